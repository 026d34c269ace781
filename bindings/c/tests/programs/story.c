#include "story.h"

#include <dlfcn.h>
#include <poll.h>

enum { HANG_GUARD_S = 240 };

int main(int argc, char **argv) {
  CHECK(argc == 2);
  alarm(HANG_GUARD_S);
  void (*story)(void);
  *(void **)&story = dlsym(RTLD_DEFAULT, argv[1]);
  CHECK(story);
  story();
  return 0;
}

void tell_key(const cic_key *key) {
  char bytes[1024];
  size_t len;
  OK(cic_key_pack(key, bytes, sizeof bytes, &len));
  tell(bytes, len);
}

cic_key *hear_key(void) {
  char bytes[1024];
  cic_key *key;
  OK(cic_key_unpack(bytes, hear(bytes, sizeof bytes), &key));
  return key;
}

uint8_t pattern(size_t offset) { return (uint8_t)(offset % 251 + 1); }

cic_buffer *patterned_buffer(int kind) {
  static uint8_t bytes[MIB];
  for (size_t i = 0; i < MIB; i++) bytes[i] = pattern(i);
  cic_buffer *buffer;
  OK(cic_buffer_new(kind, 0, MIB, &buffer));
  OK(cic_buffer_write(buffer, 0, bytes, MIB));
  return buffer;
}

bool holds_pattern(uint64_t ptr, size_t from, size_t len) {
  static uint8_t bytes[MIB];
  CU(cuMemcpyDtoH_v2(bytes, ptr, len));
  for (size_t i = 0; i < len; i++) {
    if (bytes[i] != pattern(from + i)) return false;
  }
  return true;
}

const cic_key *key_of(const cic_buffer *buffer) {
  return cic_registration_key(cic_buffer_registration(buffer));
}

cic_event await_event(int what) {
  cic_event event;
  do {
    OK(cic_events_next(PATIENCE_MS, &event));
  } while (event.what != what);
  return event;
}

bool is_readable(int fd, int timeout_ms) {
  struct pollfd watch = {.fd = fd, .events = POLLIN};
  return poll(&watch, 1, timeout_ms) == 1 && watch.revents == POLLIN;
}

void count_up(void *counter) { __atomic_add_fetch((int *)counter, 1, __ATOMIC_SEQ_CST); }

int count_of(int *counter) { return __atomic_load_n(counter, __ATOMIC_SEQ_CST); }

static int gates_closed, gates_opened;

static void wait_at_gate(void *gate) { EVENTUALLY(count_of(&gates_opened) > (intptr_t)gate); }

void close_gate(void *stream) {
  CU(cuLaunchHostFunc(stream, wait_at_gate, (void *)(intptr_t)gates_closed++));
}

void open_gate(void) { count_up(&gates_opened); }
