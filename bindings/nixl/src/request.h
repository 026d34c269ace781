// A NIXL request: one transfer for each GPU that holds its local descriptors.
#pragma once

#include <chrono>
#include <vector>

#include "metadata.h"

namespace cuda_ipc {

class Request : public nixlBackendReqH {
 public:
  Request(nixl_xfer_op_t operation, const nixl_meta_dlist_t &local,
          const nixl_meta_dlist_t &remote, std::string agent, uint32_t timeout_ms);

  // With a recipient, it gets `note` once every transfer has succeeded.
  nixl_status_t post(std::shared_ptr<Recipient> recipient, std::string note);
  nixl_status_t poll();
  // Waits for the copies in flight, which CUDA cannot cancel. Throws at the deadline, once.
  void settle();

  const std::string agent;

 private:
  using Transfer = Owned<cic_transfer, cic_transfer_free>;

  bool posted_are_done() const;
  bool post_with_note(cic_transfer *transfer);

  const uint32_t timeout_ms_;
  std::vector<Transfer> transfers_;
  size_t posted_ = 0;
  std::shared_ptr<Recipient> recipient_;
  std::string note_;
  std::optional<std::chrono::steady_clock::time_point> mailbox_full_since_;
  bool gave_up_ = false;
};

}  // namespace cuda_ipc
