#include "testkit.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>

static int channel = -1;

void give_up(const char *file, int line, const char *condition) {
  fprintf(stderr, "%s:%d: %s (last error: %s)\n", file, line, condition, cic_last_error());
  quick_exit(1);
}

pid_t start_peer(void (*role)(void)) {
  int ends[2];
  CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
  unsigned seconds_left = alarm(0);
  pid_t child = fork();
  CHECK(child >= 0);
  alarm(seconds_left);
  channel = ends[child == 0];
  close(ends[child != 0]);
  if (child == 0) {
    role();
    exit(0);
  }
  return child;
}

void join_peer(void) {
  int status;
  CHECK(wait(&status) > 0 && status == 0);
}

void tell(const void *bytes, size_t len) { CHECK(write(channel, bytes, len) == (ssize_t)len); }

size_t hear(void *buf, size_t cap) {
  ssize_t len = read(channel, buf, cap);
  CHECK(len > 0);
  return (size_t)len;
}

void meet(void) {
  char byte = 0;
  tell(&byte, 1);
  hear(&byte, 1);
}

void outlive_peer(void) {
  char byte;
  CHECK(read(channel, &byte, 1) <= 0);
}

void *shared_memory(size_t len) {
  void *memory = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  CHECK(memory != MAP_FAILED);
  return memory;
}

cic_counts stats(void) {
  cic_counts counts;
  OK(cic_stats(&counts));
  return counts;
}

double nanoseconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e9 + time.tv_nsec;
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double quantile(double *values, size_t count, double share) {
  qsort(values, count, sizeof *values, ascending);
  return values[(size_t)(share * count)];
}
