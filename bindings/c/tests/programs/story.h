// What the test programs share. A story is a function that `main` finds by the name in argv[1].
#pragma once

#include "../../../../testkit/c/testkit.h"

#ifdef __cplusplus
extern "C" {
#endif

#define GIVES(status, call) CHECK((call) == CIC_ERROR_##status)
#define SAYS(text) CHECK(strstr(cic_last_error(), text))
#define SAME(a, b) (memcmp(&(a), &(b), sizeof(a)) == 0)
// The alarm that `main` sets ends a wait that is never over.
#define EVENTUALLY(condition) \
  while (!(condition)) usleep(1000)

void tell_key(const cic_key *key);
cic_key *hear_key(void);
// A MiB in which the byte at `offset` is `pattern(offset)`.
cic_buffer *patterned_buffer(int kind);
uint8_t pattern(size_t offset);
bool holds_pattern(uint64_t ptr, size_t from, size_t len);
const cic_key *key_of(const cic_buffer *buffer);
// Skips events of other sorts.
cic_event await_event(int what);
bool is_readable(int fd, int timeout_ms);
// Adds one to an int, on any thread and as a release callback; and reads it.
void count_up(void *counter);
int count_of(int *counter);

// Holds up the work that is queued on `stream` from now on, until `open_gate`.
void close_gate(void *stream);
void open_gate(void);

#ifdef __cplusplus
}
#endif
