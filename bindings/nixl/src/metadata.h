// What the plugin keeps for each registration and each agent.
#pragma once

#include <backend/backend_aux.h>

#include <mutex>
#include <optional>

#include "status.h"

namespace cuda_ipc {

struct LocalMemory : nixlBackendMD {
  LocalMemory() : nixlBackendMD(true) {}

  // Null for memory that cannot be shared. Freeing it revokes it.
  Owned<cic_registration, cic_registration_free> registration;
  // -1 unless it is VRAM.
  int device = -1;
};

struct RemoteMemory : nixlBackendMD {
  RemoteMemory() : nixlBackendMD(false) {}

  Owned<cic_key, cic_key_free> key;
  // Where the key's range starts, in the exporter.
  uint64_t address = 0;
  // Why there is no key.
  std::optional<Failure> failure;
};

// An agent's mailbox. It is connected at first use, so that loading metadata waits for no peer.
class Recipient {
 public:
  explicit Recipient(std::string address) : address_(std::move(address)) {}

  const cic_notifier *notifier() {
    const std::lock_guard lock(mutex_);
    if (!notifier_) {
      notifier_ = make<decltype(notifier_)>(cic_notifier_connect, address_.data(), address_.size());
    }
    return notifier_.get();
  }

 private:
  const std::string address_;
  std::mutex mutex_;
  Owned<cic_notifier, cic_notifier_free> notifier_;
};

}  // namespace cuda_ipc
