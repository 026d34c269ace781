// From libcic's results to NIXL's.
#pragma once

#include <cic.h>
#include <nixl_types.h>

#include <memory>
#include <string>

namespace cuda_ipc {

template <class T, void (*Free)(T *)>
using Owned = std::unique_ptr<T, std::integral_constant<decltype(Free), Free>>;

// Thrown inside the plugin, and turned into a status by `guarded`.
struct Failure {
  nixl_status_t status;
  std::string cause;
};

// The failure of the call that this thread has just made.
Failure last_failure(cic_status status);

inline void check(cic_status status) {
  if (status != CIC_OK) throw last_failure(status);
}

// Makes a call whose last argument receives a new handle.
template <class Handle, class... Arguments>
Handle make(auto call, Arguments... arguments) {
  typename Handle::pointer made = nullptr;
  check(call(arguments..., &made));
  return Handle(made);
}

void log(int level, const std::string &message);

// NIXL passes on only the status, so the cause goes to the log.
nixl_status_t guarded(const char *action, const std::string &agent, auto body) {
  try {
    return body();
  } catch (const Failure &failure) {
    log(CIC_LOG_ERROR, std::string("cannot ") + action + " '" + agent + "': " + failure.cause);
    return failure.status;
  }
}

}  // namespace cuda_ipc
