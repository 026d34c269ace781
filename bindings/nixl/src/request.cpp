#include "request.h"

#include <algorithm>
#include <unordered_map>

namespace cuda_ipc {
namespace {

// The keys that some descriptors use, numbered as they are met.
class Keys {
 public:
  uint32_t index_of(const RemoteMemory *memory) {
    if (memory->failure) throw *memory->failure;
    if (list.empty()) list.push_back(memory->key.get());
    if (list[0] == memory->key.get()) return 0;
    const auto [found, is_new] = later_.try_emplace(memory, list.size());
    if (is_new) list.push_back(memory->key.get());
    return found->second;
  }

  std::vector<const cic_key *> list;

 private:
  std::unordered_map<const RemoteMemory *, uint32_t> later_;
};

int device_of(const nixlMetaDesc &local) {
  return static_cast<const LocalMemory *>(local.metadataP)->device;
}

}  // namespace

Request::Request(nixl_xfer_op_t operation, const nixl_meta_dlist_t &local,
                 const nixl_meta_dlist_t &remote, std::string agent, uint32_t timeout_ms)
    : agent(std::move(agent)), timeout_ms_(timeout_ms) {
  if (local.getType() != VRAM_SEG || remote.getType() != VRAM_SEG) {
    throw Failure{NIXL_ERR_NOT_SUPPORTED, "this back end moves only VRAM; name another"};
  }
  // Kept, since the page faults of a new list would cost more than filling it.
  thread_local std::vector<cic_block> room;
  const size_t count = local.descCount();
  if (count == 0) throw Failure{NIXL_ERR_INVALID_PARAM, "there are no descriptors"};
  if (room.size() < count) room.resize(count);

  std::vector<int> devices{device_of(local[0])};
  for (size_t turn = 0; turn < devices.size(); ++turn) {
    const int device = devices[turn];
    Keys keys;
    const RemoteMemory *memory = nullptr;
    uint32_t key_index = 0;
    cic_block *const blocks = room.data();
    size_t used = 0;
    for (size_t i = 0; i < count; ++i) {
      if (const int other = device_of(local[i]); other != device) [[unlikely]] {
        if (std::ranges::find(devices, other) == devices.end()) devices.push_back(other);
        continue;
      }
      if (remote[i].metadataP != memory) {
        memory = static_cast<const RemoteMemory *>(remote[i].metadataP);
        key_index = keys.index_of(memory);
      }
      blocks[used++] = {local[i].addr, remote[i].addr - memory->address, local[i].len, key_index};
    }
    const int op = operation == NIXL_READ ? CIC_READ : CIC_WRITE;
    transfers_.push_back(make<Transfer>(cic_transfer_prepare, op, device, keys.list.data(),
                                        keys.list.size(), blocks, used));
  }
}

nixl_status_t Request::post(std::shared_ptr<Recipient> recipient, std::string note) {
  recipient_ = std::move(recipient);
  note_ = std::move(note);
  posted_ = 0;
  gave_up_ = false;
  mailbox_full_since_.reset();
  return poll();
}

nixl_status_t Request::poll() {
  for (; posted_ < transfers_.size(); ++posted_) {
    cic_transfer *transfer = transfers_[posted_].get();
    // NIXL gives no stream: as with its other back ends, the caller has seen to the ordering.
    if (!recipient_ || posted_ + 1 < transfers_.size()) {
      check(cic_transfer_post(transfer, CIC_NO_STREAM));
    } else if (!posted_are_done() || !post_with_note(transfer)) {
      return NIXL_IN_PROG;
    }
  }
  return posted_are_done() ? NIXL_SUCCESS : NIXL_IN_PROG;
}

bool Request::posted_are_done() const {
  bool done = true;
  for (size_t i = 0; i < posted_ && done; ++i) {
    check(cic_transfer_is_done(transfers_[i].get(), &done));
  }
  return done;
}

// False while the mailbox is full. NIXL has no status for "try again", so the next poll does that.
bool Request::post_with_note(cic_transfer *transfer) {
  cic_post options{};
  options.after_stream = CIC_NO_STREAM;
  options.notifier = recipient_->notifier();
  options.note = note_.data();
  options.note_len = note_.size();
  const cic_status status = cic_transfer_post_with(transfer, &options);
  if (status == CIC_ERROR_BUSY) {
    const auto now = std::chrono::steady_clock::now();
    if (!mailbox_full_since_) mailbox_full_since_ = now;
    if (now - *mailbox_full_since_ < std::chrono::milliseconds(timeout_ms_)) return false;
  }
  check(status);
  return true;
}

void Request::settle() {
  // NIXL repeats a refused release only to delete the request, whatever the answer.
  if (gave_up_) return;
  for (const Transfer &transfer : transfers_) {
    const cic_status status = cic_transfer_wait(transfer.get(), timeout_ms_);
    gave_up_ = status == CIC_ERROR_TIMEOUT || status == CIC_ERROR_HUNG;
    if (gave_up_) {
      throw Failure{NIXL_ERR_REPOST_ACTIVE,
                    std::string(cic_last_error()) + "; its copies go on, so keep their memory"};
    }
  }
}

}  // namespace cuda_ipc
