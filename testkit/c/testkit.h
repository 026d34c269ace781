// What the C tests and benchmarks share: checks, a second process, and a clock.
// Compile testkit.c and driver.c with the program, and define _GNU_SOURCE.
#pragma once

#include <cic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "driver.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { PATIENCE_MS = 60000 };

#define CHECK(condition) ((condition) ? (void)0 : give_up(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == CIC_OK)
#define CU(call) CHECK((call) == 0)

// Ends the process by `quick_exit`.
void give_up(const char *file, int line, const char *condition) __attribute__((noreturn));

// Forks a process that runs `role` and exits, and gives its pid. Call it before any use of CUDA.
// The process gets what is left of this one's `alarm`.
pid_t start_peer(void (*role)(void));
void join_peer(void);
// One message to the other process, and one from it.
void tell(const void *bytes, size_t len);
size_t hear(void *buf, size_t cap);
// Returns once both processes have called it.
void meet(void);
// Returns once the other process has ended.
void outlive_peer(void);
// Zeroed host memory that a peer started later sees too.
void *shared_memory(size_t len);

cic_counts stats(void);

double nanoseconds(void);
// The value that this share of them is below. Sorts the values.
double quantile(double *values, size_t count, double share);

#ifdef __cplusplus
}
#endif
