/* Times UCX and libcic in turn, on the same driver and with the same work. */
#include <pthread.h>
#include <stdatomic.h>
#include <ucp/api/ucp_version.h>

#include "fixture.h"

enum { SAMPLES = 31, ORDER = 1 << 14, MISS_ROUNDS = 5, MAX_PACED_HITS = 1 << 18 };

typedef void writer(size_t, size_t, const cic_block *, size_t, size_t);
typedef enum { FRESH, AGAIN, ONE } posting;

/* The parameters of a row. Each kind of row reads those that it needs. */
typedef struct {
    size_t regions, blocks;
    int from_bytes, apart;
    posting posting;
} work;

/* One sample of one side, in nanoseconds an operation. */
typedef double sampler(int side, work);

static const char *wanted = "";

static void row(const char *name, sampler *sample, work what, size_t samples, double target) {
    if (!strstr(name, wanted)) return;
    double times[SIDES][SAMPLES], medians[SIDES];
    for (size_t i = 0; i < samples * SIDES; i++) {
        /* Neither side always goes first. */
        int s = (i + i / SIDES) % SIDES;
        times[s][i / SIDES] = sample(s, what);
    }
    printf("| %s ", name);
    for (int s = 0; s < SIDES; s++) {
        double spread = quantile(times[s], samples, 0.75) - quantile(times[s], samples, 0.25);
        medians[s] = quantile(times[s], samples, 0.5);
        printf("| %.1f ±%.0f%% ", medians[s], 50 * spread / medians[s]);
    }
    double ratio = medians[0] / medians[1];
    printf("| %.2f | ", ratio);
    if (target) printf("%g%s ", target, ratio < target ? ", missed" : "");
    puts("|");
    fflush(stdout);
}

typedef struct {
    int side;
    work what;
    uint32_t first;
    pthread_barrier_t *together;
    double time;
} hitter;

static void *hit(void *argument) {
    hitter *self = argument;
    const side *side = sides[self->side];
    uint32_t order[ORDER];
    random_order(order, ORDER, self->first, self->what.regions);
    uint64_t (*run)(const uint32_t *, size_t) = self->what.from_bytes ? side->from_bytes : side->map_and_unmap;
    enter_context();
    check_mapping(self->side, order[ORDER - 1], run(order, ORDER));
    if (self->together) pthread_barrier_wait(self->together);
    /* Long enough that two threads overlap for nearly all of it. */
    double start = nanoseconds(), end;
    size_t done = 0;
    do {
        run(order, ORDER);
        done += ORDER;
    } while ((end = nanoseconds()) - start < 5e6);
    self->time = (end - start) / done;
    return NULL;
}

static double one_thread(int s, work what) {
    hitter only = {s, what, 0, NULL, 0};
    hit(&only);
    return only.time;
}

static double two_threads(int s, work what) {
    pthread_barrier_t together;
    pthread_barrier_init(&together, NULL, 2);
    hitter first = {s, what, 0, &together, 0}, second = {s, what, what.apart, &together, 0};
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, hit, &second));
    hit(&first);
    pthread_join(thread, NULL);
    return (first.time + second.time) / 2;
}

static atomic_int is_missing;

static void *keep_missing(void *argument) {
    static uint32_t used[SIDES];
    int s = *(int *)argument;
    enter_context();
    for (int i = 0; i < FRESH_REGIONS / MISS_ROUNDS; i++) {
        uint32_t index = FIRST_FRESH + used[s]++;
        check_mapping(s, index, sides[s]->map_and_unmap(&index, 1));
    }
    is_missing = 0;
    return NULL;
}

/* Hits come at a steady pace, as requests do. In a tight loop, those between two opens would swamp
 * the few that wait for one. */
static double slow_hits(int s, work what) {
    static double times[MAX_PACED_HITS];
    size_t count = 0;
    pthread_t thread;
    is_missing = 1;
    CHECK(!pthread_create(&thread, NULL, keep_missing, &s));
    do {
        uint32_t index = count % what.regions;
        double start = nanoseconds();
        sides[s]->map_and_unmap(&index, 1);
        double end = nanoseconds();
        times[count++] = end - start;
        while (nanoseconds() < end + 20e3) {}
    } while (is_missing && count < MAX_PACED_HITS);
    pthread_join(thread, NULL);
    return quantile(times, count, 0.999);
}

static double write_blocks(int s, work what, size_t times) {
    writer *run = (writer *[]){sides[s]->write, sides[s]->write_again, sides[s]->write_one}[what.posting];
    size_t first = what.regions == 1 ? FIRST_WHOLE : FIRST_PART;
    const cic_block *blocks = scattered(what.blocks, what.regions);
    run(first, what.regions, blocks, what.blocks, 0);
    double start = nanoseconds();
    run(first, what.regions, blocks, what.blocks, times);
    return (nanoseconds() - start) / times / what.blocks;
}

static double writes(int s, work what) { return write_blocks(s, what, 1 + 8192 / what.blocks); }

static void write_row(const char *name, work what, double target) {
    if (!strstr(name, wanted)) return;
    simulate("reset");
    refill_local();
    for (int s = 0; s < SIDES; s++) {
        write_blocks(s, what, 1);
        check_written(s, what.blocks, what.regions);
    }
    simulate("no_bytes");
    size_t best_window = 0;
    double best = 0;
    for (ucx_window = 4; ucx_window <= 4096; ucx_window *= 4) {
        double tries[3] = {writes(0, what), writes(0, what), writes(0, what)}, time = quantile(tries, 3, 0);
        if (!best_window || time < best) best = time, best_window = ucx_window;
    }
    ucx_window = best_window;
    row(name, writes, what, SAMPLES, target);
}

static double registering(int s, work what) {
    (void)what;
    double start = nanoseconds();
    sides[s]->register_and_pack(&local, 2048, 0);
    return (nanoseconds() - start) / 2048;
}

/* What both sides pay the driver for each call. */
static void print_driver_costs(void) {
    enum { CALLS = 4096 };
    void *stream, *event, *context;
    uint64_t id;
    simulate("reset,no_bytes");
    CHECK(!cuStreamCreate(&stream, 1) && !cuEventCreate(&event, 2));
    printf("\nThe driver's own time a call, in ns:");
#define COST(name, ...)                                                       \
    do {                                                                      \
        double times[SAMPLES];                                                \
        for (int sample = 0; sample < SAMPLES; sample++) {                    \
            double start = nanoseconds();                                     \
            for (int i = 0; i < CALLS; i++) CHECK(name(__VA_ARGS__) == 0);    \
            times[sample] = (nanoseconds() - start) / CALLS;                  \
            CHECK(!cuCtxSynchronize());                                       \
        }                                                                     \
        printf(" %s %.1f", #name, quantile(times, SAMPLES, 0.5));             \
    } while (0)
    COST(cuCtxGetCurrent, &context);
    COST(cuPointerGetAttribute, &id, 7, local.address);
    COST(cuMemcpyAsync, local.address, local.address + BLOCK, BLOCK, stream);
    COST(cuEventRecord, event, stream);
    COST(cuEventQuery, event);
    puts("");
}

int main(int argc, char **argv) {
    if (argc > 1) wanted = argv[1];
    fixture_start();
    char name[256];
    int version, simulated = simulate("reset");
    CHECK(!cuDeviceGetName(name, sizeof name, 0) && !cuDriverGetVersion(&version));
    printf("UCX %d.%d and libcic on %s, driver version %d\n", UCP_API_MAJOR, UCP_API_MINOR,
           simulated ? "the simulator (not a GPU; the timed transfers move no bytes)" : name, version);
    printf("Medians of %d samples, in ns an operation or a block, ± half their middle range\n\n", SAMPLES);
    puts("| Work | UCX | libcic | Times faster | Target |\n|---|--:|--:|--:|--:|");

    for (int from_bytes = 0; from_bytes < 2; from_bytes++) {
        for (size_t regions = 1; regions <= HIT_REGIONS; regions *= 64) {
            snprintf(name, sizeof name, "%s, %zu region%s", from_bytes ? "Key from bytes, map, unmap" : "Map, unmap",
                     regions, regions == 1 ? "" : "s");
            row(name, one_thread, (work){.regions = regions, .from_bytes = from_bytes}, SAMPLES, from_bytes ? 2 : 3);
        }
    }
    row("Two threads, same region", two_threads, (work){.regions = 1}, SAMPLES, 20);
    row("Two threads, different regions", two_threads, (work){.regions = 1, .apart = 1}, SAMPLES, 20);
    simulate("delay=cuIpcOpenMemHandle_v2:2000");
    row("99.9th percentile hit during misses", slow_hits, (work){.regions = 64}, MISS_ROUNDS, 100);
    simulate("reset");

    for (posting posting = FRESH; posting <= AGAIN; posting++) {
        for (int shape = 0; shape < 4; shape++) {
            work what = {.regions = shape % 2 ? PARTS : 1, .blocks = shape < 2 ? 1024 : MAX_BLOCKS, .posting = posting};
            snprintf(name, sizeof name, "%s, %zu blocks, %zu region%s", posting == FRESH ? "Prepare, post, wait" : "Post again",
                     what.blocks, what.regions, what.regions == 1 ? "" : "s");
            write_row(name, what, posting == FRESH ? 6 : 10);
        }
    }
    write_row("One block, start to finish", (work){.regions = 1, .blocks = 1, .posting = ONE}, 1);
    write_row("One block, as a prepared transfer", (work){.regions = 1, .blocks = 1, .posting = FRESH}, 0.8);
    row("Register, pack, deregister", registering, (work){0}, SAMPLES, 1);
    print_driver_costs();
    fixture_stop();
    return 0;
}
