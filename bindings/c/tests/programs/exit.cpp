// The ways in which C++ programs end.
#include <atomic>
#include <csignal>
#include <memory>
#include <thread>

#include "story.h"

namespace {

void export_until_the_importer_ends() {
  cic_buffer *buffer = patterned_buffer(CIC_KIND_LEGACY);
  tell_key(key_of(buffer));
  outlive_peer();
  cic_buffer_free(buffer);
}

cic_transfer *prepare_read(const cic_key *key, const cic_buffer *into) {
  cic_block block = {cic_buffer_ptr(into), 0, MIB, 0};
  cic_transfer *t;
  OK(cic_transfer_prepare(CIC_READ, 0, &key, 1, &block, 1, &t));
  return t;
}

// One of each handle.
struct Engine {
  bool outlives_driver;
  cic_key *key;
  cic_buffer *buffer;
  cic_registration *registration;
  cic_transfer *transfer;
  cic_ipc_event *event;
  cic_mailbox *mailbox;
  cic_notifier *notifier;
  cic_progress *progress;
  cic_mapping plain, on_stream;
  void *stream;

  Engine(const cic_key *peers, bool outlives_driver) : outlives_driver(outlives_driver) {
    char address[CIC_KEY_CAP];
    size_t len;
    stream = start_cuda();
    OK(cic_key_slice(peers, 0, MIB, &key));
    buffer = patterned_buffer(CIC_KIND_ANY);
    OK(cic_register(cic_buffer_ptr(buffer), 64, &registration));
    transfer = prepare_read(key, buffer);
    OK(cic_transfer_post(transfer, stream));
    OK(cic_transfer_wait(transfer, PATIENCE_MS));
    OK(cic_ipc_event_new(0, &event));
    OK(cic_mailbox_new(&mailbox));
    OK(cic_mailbox_pack(mailbox, address, sizeof address, &len));
    OK(cic_notifier_connect(address, len, &notifier));
    OK(cic_progress_new("engine", &progress));
    OK(cic_map(key, 0, &plain));
    OK(cic_map(key, 0, &on_stream));
  }

  ~Engine() {
    enum { DEINITIALIZED = 4 };
    int count;
    cic_mapping late;
    CHECK(cuDeviceGetCount(&count) == (outlives_driver ? DEINITIALIZED : 0));
    if (outlives_driver) {
      GIVES(SHUT_DOWN, cic_map(key, 0, &late)), SAYS("shut down");
    } else {
      GIVES(INVALID_ARGUMENT, cic_map(key, 99, &late)), SAYS("no device 99");
    }
    cic_unmap(&plain);
    OK(cic_unmap_after(&on_stream, stream));
    cic_progress_free(progress);
    cic_notifier_free(notifier);
    cic_mailbox_free(mailbox);
    cic_ipc_event_free(event);
    cic_transfer_free(transfer);
    OK(cic_revoke(registration, PATIENCE_MS));
    cic_registration_free(registration);
    cic_buffer_free(buffer);
    cic_key_free(key);
    if (outlives_driver) OK(cic_shutdown());
    puts(outlives_driver ? "released after the driver" : "released");
  }
};

// Made before the driver starts, so destroyed after it has gone.
std::unique_ptr<Engine> global;

}  // namespace

extern "C" void release_in_destructors() {
  start_peer(export_until_the_importer_ends);
  cic_key *key = hear_key();
  global.reset(new Engine(key, true));
  static Engine in_function(key, false);
  thread_local Engine of_main_thread(key, false);
  std::thread([key] {
    thread_local std::unique_ptr<Engine> older_than_any_call;
    older_than_any_call.reset(new Engine(key, false));
  }).join();
  cic_key_free(key);
}

static void use_logger(int, const char *, void *) {
  static std::atomic<bool> destroyed;
  static struct Logger {
    ~Logger() { destroyed = true; }
  } logger;
  CHECK(!destroyed);
}

extern "C" void log_to_an_object_made_on_first_use() {
  OK(cic_set_log_callback(use_logger, nullptr));
  OK(cic_init(nullptr));
  use_logger(CIC_LOG_INFO, "started", nullptr);
}

extern "C" void log_from_a_destructor_that_outlives_the_logger() {
  OK(cic_init(nullptr));
  static struct Application {
    ~Application() { OK(cic_shutdown()); }
  } application;
  use_logger(CIC_LOG_INFO, "started", nullptr);
  OK(cic_set_log_callback(use_logger, nullptr));
}

// Starts threads that copy for as long as they can, and says so once all of them have.
static void keep_copying(bool stall) {
  start_peer(export_until_the_importer_ends);
  const cic_key *key = hear_key();
  static std::atomic<int> posted;
  cic_transfer *transfers[2];
  for (auto &t : transfers) t = prepare_read(key, patterned_buffer(CIC_KIND_ANY));
  if (stall) CU(cuSimControl(nullptr, "pause_streams"));
  for (auto t : transfers) {
    std::thread([t] {
      OK(cic_transfer_post(t, CIC_NO_STREAM));
      posted++;
      cic_status status;
      while (!(status = cic_transfer_wait(t, CIC_FOREVER)) &&
             !(status = cic_transfer_post(t, CIC_NO_STREAM))) {
      }
      GIVES(SHUT_DOWN, status);
    }).detach();
  }
  EVENTUALLY(posted == 2);
  puts("copying");
  fflush(stdout);
}

extern "C" void exit_with_copies_running() {
  keep_copying(false);
  exit(3);
}

extern "C" void copy_until_killed() {
  signal(SIGINT, SIG_DFL);
  keep_copying(false);
  for (;;) pause();
}

extern "C" void exit_on_ctrl_c_with_copies_running() {
  static std::atomic<bool> interrupted;
  signal(SIGINT, [](int) { interrupted = true; });
  keep_copying(false);
  EVENTUALLY(interrupted);
  exit(130);
}

extern "C" void exit_with_copies_stalled() {
  setenv("CUDA_IPC_CACHE_EXIT_TIMEOUT", "500ms", 1);
  keep_copying(true);
  exit(3);
}
