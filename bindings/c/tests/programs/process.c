// Settings, logs and the watchdog.
#include <pthread.h>

#include "story.h"

static void init_with(const char *name, const char *value) {
  cic_config *config;
  OK(cic_config_new(&config));
  OK(cic_config_set(config, name, value));
  OK(cic_init(config));
  cic_config_free(config);
}

void settings_apply_once_and_shutdown_is_final(void) {
  cic_config *config;
  cic_peer_id id;
  setenv("CUDA_IPC_CACHE_MAX_BYTES", "lots", 1);
  GIVES(INVALID_SETTING, cic_own_id(&id)), SAYS("CUDA_IPC_CACHE_MAX_BYTES=\"lots\"");
  unsetenv("CUDA_IPC_CACHE_MAX_BYTES");
  OK(cic_config_new(&config));
  GIVES(INVALID_SETTING, cic_config_set(config, "colour\n", "%s")), SAYS("MAX_REGIONS");
  CHECK(!strchr(cic_last_error(), '\n'));
  GIVES(INVALID_SETTING, cic_config_set(config, "log", "verbose")), SAYS("debug or trace");
  GIVES(INVALID_ARGUMENT, cic_config_set(config, "log", NULL));
  GIVES(INVALID_ARGUMENT, cic_config_set(config, "log", "\xff")), SAYS("UTF-8");
  OK(cic_config_set(config, "driver", "/no/such/libcuda.so"));
  GIVES(NO_DRIVER, cic_init(config));
  CHECK(!cic_is_initialized());

  init_with("Max-Regions", " 0 ");
  CHECK(cic_is_initialized());
  GIVES(INVALID_SETTING, cic_init(config));
  OK(cic_init(NULL));
  cic_config_free(config);
  cic_buffer *buffer = patterned_buffer(CIC_KIND_ANY);
  cic_mapping mapping, refused;
  OK(cic_map(key_of(buffer), 0, &mapping));
  cic_unmap(&mapping);
  CHECK(stats().regions == 0);

  uint8_t byte;
  start_cuda();
  OK(cic_map(key_of(buffer), 0, &mapping));
  OK(cic_shutdown());
  OK(cic_shutdown());
  GIVES(SHUT_DOWN, cic_map(key_of(buffer), 0, &refused));
  CU(cuMemcpyDtoH_v2(&byte, mapping.ptr + 5, 1));
  CHECK(byte == pattern(5) && !cic_is_initialized());
  cic_unmap(&mapping);
  cic_buffer_free(buffer);
}

void the_driver_and_its_failures_are_described(void) {
  cic_driver_info driver;
  cic_device_info device;
  cic_buffer *buffer;
  CHECK(strcmp(cic_version(), getenv("EXPECTED_VERSION")) == 0);
  OK(cic_driver_describe(&driver));
  CHECK(driver.version == 13000 && driver.devices == 4 && driver.batch_copy);
  OK(cic_device_describe(1, &device));
  CHECK(strlen(device.name) > 0 && device.peers == 0xd && device.kinds == 0x1f);

  CU(cuSimControl(NULL, "fail_nth=cuMemAlloc_v2:1:999"));
  GIVES(DRIVER, cic_buffer_new(CIC_KIND_LEGACY, 0, MIB, &buffer)), SAYS("CUDA_ERROR_UNKNOWN");
  OK(cic_driver_describe(&driver));
  CHECK(cic_last_driver_code() == 999);
  GIVES(INVALID_ARGUMENT, cic_stats(NULL));
  CHECK(cic_last_driver_code() == 0);
}

void a_forked_child_is_refused_and_harms_nothing(void) {
  cic_buffer *buffer = patterned_buffer(CIC_KIND_ANY);
  cic_mapping mapping, refused;
  OK(cic_map(key_of(buffer), 0, &mapping));
  if (fork() == 0) {
    GIVES(FORKED, cic_map(key_of(buffer), 0, &refused)), SAYS("exec");
    OK(cic_set_hang_handler(NULL, NULL));
    cic_unmap(&mapping);
    cic_buffer_free(buffer);
    exit(0);
  }
  join_peer();
  OK(cic_mapping_check(&mapping));
  cic_unmap(&mapping);
  cic_buffer_free(buffer);
}

// With no call to set anything up.
void start_and_stop(void) {
  cic_buffer_free(patterned_buffer(CIC_KIND_ANY));
  OK(cic_shutdown());
}

static void print_line(int level, const char *message, void *prefix) {
  printf("%s %d %s\n", (const char *)prefix, level, message);
}

void start_and_stop_with_a_log_callback(void) {
  OK(cic_set_log_callback(print_line, "taken"));
  start_and_stop();
}

void start_with_a_log_setting_and_take_the_callback_back(void) {
  OK(cic_set_log_callback(print_line, "taken"));
  init_with("log", "Debug");
  OK(cic_set_log_callback(NULL, NULL));
  OK(cic_shutdown());
}

static int inside_callback, may_return;

static void block_in_log(int level, const char *message, void *data) {
  (void)level, (void)message, (void)data;
  count_up(&inside_callback);
  EVENTUALLY(count_of(&may_return));
}

static void *shut_down(void *nothing) {
  OK(cic_shutdown());
  return nothing;
}

void removing_a_callback_tells_whether_it_still_runs(void) {
  pthread_t thread;
  init_with("log", "cuda_ipc_cache::cleanup");
  OK(cic_set_log_callback(block_in_log, NULL));
  CHECK(pthread_create(&thread, NULL, shut_down, NULL) == 0);
  EVENTUALLY(count_of(&inside_callback));
  GIVES(TIMEOUT, cic_set_log_callback(NULL, NULL)), SAYS("old callback");
  count_up(&may_return);
  CHECK(pthread_join(thread, NULL) == 0);
}

void log_after_a_failed_start(void) {
  uint32_t timeout;
  setenv("CUDA_IPC_CACHE_PEER_TIMEOUT", "soon", 1);
  GIVES(INVALID_SETTING, cic_peer_timeout(&timeout));
  OK(cic_set_log_callback(print_line, "taken"));
  OK(cic_log(CIC_LOG_WARN, "two\nlines %s"));
  OK(cic_log(CIC_LOG_DEBUG, "filtered"));
  GIVES(INVALID_ARGUMENT, cic_log(0, "no level"));
  GIVES(INVALID_ARGUMENT, cic_log(CIC_LOG_WARN, NULL));
  setenv("CUDA_IPC_CACHE_PEER_TIMEOUT", "1500ms", 1);
  OK(cic_peer_timeout(&timeout));
  CHECK(timeout == 1500);
}

typedef struct {
  int calls;
  bool local;
  cic_peer_id peer;
} hang;

static void note_hang(const char *report, const cic_peer_id *peer, void *data) {
  hang *seen = data;
  CHECK(strstr(report, "decode %s") && !strstr(report, "idle"));
  seen->local = !peer;
  if (peer) seen->peer = *peer;
  count_up(&seen->calls);
}

static void get_stuck(void) {
  static hang seen;
  cic_progress *idle, *stuck;
  init_with("hang_hard", "4s");
  OK(cic_set_hang_handler(note_hang, &seen));
  cic_buffer *buffer = patterned_buffer(CIC_KIND_ANY);
  tell_key(key_of(buffer));
  meet();
  OK(cic_progress_new("idle", &idle));
  OK(cic_progress_pause(idle));
  OK(cic_progress_new("decode %s", &stuck));
  OK(cic_progress_pause(stuck));
  OK(cic_progress_checkpoint(stuck));
  EVENTUALLY(count_of(&seen.calls));
  CHECK(seen.local);
  meet();
  cic_progress_free(stuck);
  cic_progress_free(idle);
  cic_buffer_free(buffer);
}

void a_stuck_loop_reaches_the_handlers_of_both_processes(void) {
  static hang seen;
  setenv("CUDA_IPC_CACHE_LOG", "off", 1);
  start_peer(get_stuck);
  int events;
  cic_key_info info;
  cic_key *key = hear_key();
  OK(cic_events_fd(&events));
  OK(cic_set_hang_handler(note_hang, &seen));
  OK(cic_key_describe(key, &info));
  OK(cic_prefetch((const cic_key *[]){key}, 1, 0));
  meet();
  cic_event event = await_event(CIC_EVENT_PEER_HUNG);
  EVENTUALLY(count_of(&seen.calls));
  CHECK(!seen.local && SAME(seen.peer, info.id.exporter) && SAME(event.peer, seen.peer));
  meet();
  cic_key_free(key);
  join_peer();
}
