// Two processes run each job in step: both go through its function, and `meet` between its parts.
// Only one of them times anything between two meetings.
#pragma once

#include "../../../testkit/c/testkit.h"

enum { MAX_N = 100000, SMALL = 4096, SLOT_CAP = 504 };

typedef struct {
  size_t len;
  char bytes[SLOT_CAP];
} packed;

extern bool is_exporter;
// The size of the job: how many keys, ranges, blocks or messages.
extern size_t n;
// The first round checks the bytes of each copy, and its times are not kept.
extern bool is_first_round;
extern void *stream;
// Both processes see these MAX_N slots, which stand for the program's own channel.
extern packed *slots;
// Each process has its own MAX_N of these.
extern cic_registration *registrations[];
extern cic_key *keys[];
#define KEYS ((const cic_key *const *)keys)

void record(const char *row, double nanoseconds_an_item);

#define FOR(count) for (size_t i = 0; i < (count); i++)
// Times statements that handle `count` items together.
#define TIME(row, count, ...)                       \
  do {                                              \
    double start = nanoseconds();                   \
    __VA_ARGS__;                                    \
    record(row, (nanoseconds() - start) / (count)); \
  } while (0)
// Times statements for each `i` below `count`.
#define EACH(row, count, ...) TIME(row, count, FOR(count) { __VA_ARGS__; })

// The byte that the exporter's item `i` starts with.
static inline uint8_t mark(size_t i) { return i % 251 + 1; }

// Registers a range as `registrations[i]`, and packs its key into `slots[i]`.
void offer(size_t i, uint64_t ptr, size_t len, uint32_t flags);
// Unpacks `slots[i]` as `keys[i]`.
void take_key(size_t i);
// Maps `keys[i]`, and checks its first byte.
void check_key(size_t i, uint8_t byte);

void time_keys(void), time_shares(void), time_sleep(void), time_buffers(void);
void time_transfers(void), time_events(void), time_notifications(void);
