// Times the calls of cic.h against a second process, at two sizes. See `run` beside this file.
#include "bench.h"

enum { SIZES = 2, GROWTH = 10, MAX_ROWS = 100, MAX_ROUNDS = 99, HANG_GUARD_S = 900 };

bool is_exporter, is_first_round;
size_t n;
void *stream;
packed *slots;
cic_registration *registrations[MAX_N];
cic_key *keys[MAX_N];

// The peer is a fork, so a name has the same address in both processes.
static struct {
  const char *name;
  double times[SIZES][MAX_ROUNDS + 1];
} *rows;
static size_t smaller = 1000, rounds = 7, size_now, round_now;

void record(const char *name, double time) {
  size_t at = 0;
  while (rows[at].name && rows[at].name != name) CHECK(++at < MAX_ROWS);
  rows[at].name = name;
  rows[at].times[size_now][round_now] = time;
}

void offer(size_t i, uint64_t ptr, size_t len, uint32_t flags) {
  OK(cic_register_with(ptr, len, flags, &registrations[i]));
  OK(cic_registration_pack(registrations[i], slots[i].bytes, SLOT_CAP, &slots[i].len));
}

void take_key(size_t i) { OK(cic_key_unpack(slots[i].bytes, slots[i].len, &keys[i])); }

void check_key(size_t i, uint8_t byte) {
  cic_mapping mapping;
  OK(cic_map(keys[i], 0, &mapping));
  CHECK(byte_at(mapping.ptr) == byte);
  cic_unmap(&mapping);
}

static void run_jobs(void) {
  void (*jobs[])(void) = {time_keys,      time_shares, time_sleep,        time_buffers,
                          time_transfers, time_events, time_notifications};
  stream = start_cuda();
  FOR(sizeof jobs / sizeof *jobs) {
    for (size_now = 0, n = smaller; size_now < SIZES; size_now++, n *= GROWTH) {
      for (round_now = 0; round_now <= rounds; round_now++) {
        is_first_round = round_now == 0;
        jobs[i]();
        meet();
      }
    }
  }
}

static void export(void) {
  is_exporter = true;
  run_jobs();
}

static size_t parse(const char *text, size_t least, size_t most) {
  char *end;
  size_t value = strtoul(text, &end, 10);
  if (!*end && least <= value && value <= most) return value;
  fprintf(stderr, "usage: run [SIZE [ROUNDS]], with a SIZE of 10 to %d and 1 to %d ROUNDS\n",
          MAX_N / GROWTH, MAX_ROUNDS);
  exit(2);
}

int main(int argc, char **argv) {
  if (argc > 1) smaller = parse(argv[1], 10, MAX_N / GROWTH);
  if (argc > 2) rounds = parse(argc == 3 ? argv[2] : "", 1, MAX_ROUNDS);
  // A process that polls would not notice the other's death.
  alarm(HANG_GUARD_S);
  // The larger size may be above the default limit.
  setenv("CUDA_IPC_CACHE_MAX_REGIONS", "inf", true);
  rows = shared_memory((MAX_ROWS + 1) * sizeof *rows);
  slots = shared_memory(MAX_N * sizeof *slots);
  start_peer(export);
  run_jobs();
  join_peer();

  cic_device_info gpu;
  OK(cic_device_describe(0, &gpu));
  const char *simulator = "the simulator (not a GPU; the timed transfers move no bytes)";
  printf("libcic %s on %s\n", cic_version(), simulate("reset") ? simulator : gpu.name);
  printf("Medians of %zu rounds, in ns an item. Rows marked * have a tenth of the items.\n\n", rounds);
  printf("| Work | %zu | %zu | Growth |\n|---|--:|--:|--:|\n", smaller, GROWTH * smaller);
  for (size_t at = 0; rows[at].name; at++) {
    double median[SIZES];
    FOR(SIZES) median[i] = quantile(rows[at].times[i] + 1, rounds, 0.5);
    printf("| %s | %.1f | %.1f | %.1f |\n", rows[at].name, median[0], median[1], median[1] / median[0]);
  }
  return 0;
}
