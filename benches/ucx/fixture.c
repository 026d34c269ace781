#include "fixture.h"

const side *const sides[SIDES] = {&ucx_side, &cic_side};
region local;

/* Slots are two blocks wide, and are dealt out to the regions in turn. */
enum { SLOTS = (MAX_BLOCKS + PARTS - 1) / PARTS * PARTS, SPAN = SLOTS * 2 * BLOCK, SMALL = 64 << 10 };

typedef struct {
    int side;
    size_t count, regions;
    uint64_t seed;
} request;

static region (*regions)[REGIONS];
static uint64_t seed, *staging;

static uint64_t word(uint64_t salt, uint64_t index) {
    uint64_t mixed = (index + 1 + (salt << 40)) * 0x9e3779b97f4a7c15u;
    return mixed ^ mixed >> 29;
}

void random_order(uint32_t *order, size_t count, uint32_t first, uint32_t n_regions) {
    for (size_t i = 0; i < count; i++) order[i] = first + (word(first, i) >> 32) % n_regions;
}

const cic_block *scattered(size_t count, size_t n_regions) {
    static cic_block blocks[MAX_BLOCKS];
    /* These primes do not divide SLOTS, so no slot comes twice. */
    for (size_t i = 0; i < count; i++) {
        size_t here = i * 48271 % SLOTS, there = i * 69623 % SLOTS;
        blocks[i] = (cic_block){local.address + here * 2 * BLOCK, there / n_regions * 2 * BLOCK, BLOCK,
                                there % n_regions};
    }
    return blocks;
}

static char has_arrived(request asked) {
    const region *first = &regions[asked.side][asked.regions == 1 ? FIRST_WHOLE : FIRST_PART];
    const cic_block *blocks = scattered(asked.count, asked.regions);
    for (size_t i = 0; i < asked.count; i++) {
        uint64_t found[BLOCK / 8], start = (blocks[i].local_ptr - local.address) / 8;
        CHECK(!cuMemcpyDtoH_v2(found, first[blocks[i].key_index].address + blocks[i].remote_offset, BLOCK));
        for (size_t at = 0; at < BLOCK / 8; at++) {
            if (found[at] != word(asked.seed, start + at)) return 0;
        }
    }
    return 1;
}

static void export_and_serve(void) {
    enter_context();
    for (int s = 0; s < SIDES; s++) {
        sides[s]->start();
        for (size_t i = 0; i < REGIONS; i++) {
            region *made = &regions[s][i];
            uint64_t mark = word(s, i);
            made->len = i < FIRST_WHOLE ? SMALL : i == FIRST_WHOLE ? SPAN : SPAN / PARTS;
            made->address = allocate(made->len);
            upload(made->address, &mark, sizeof mark);
            sides[s]->register_and_pack(made, 1, 1);
        }
    }
    meet();
    for (request asked; hear(&asked, sizeof asked), asked.count > 0;) {
        char answer = has_arrived(asked);
        tell(&answer, 1);
    }
}

void fixture_start(void) {
    regions = shared_memory(SIDES * sizeof *regions);
    pid_t exporter = start_peer(export_and_serve);
    enter_context();
    local = (region){.address = allocate(SPAN), .len = SPAN};
    CHECK((staging = malloc(SPAN)));
    meet();
    for (int s = 0; s < SIDES; s++) {
        sides[s]->start();
        sides[s]->adopt(regions[s], REGIONS, exporter);
    }
}

void fixture_stop(void) {
    tell(&(request){.count = 0}, sizeof(request));
    join_peer();
}

void check_mapping(int s, uint32_t index, uint64_t ptr) {
    uint64_t mark = 0;
    CHECK(!cuMemcpyDtoH_v2(&mark, ptr, sizeof mark) && mark == word(s, index));
}

void refill_local(void) {
    seed++;
    for (size_t i = 0; i < SPAN / 8; i++) staging[i] = word(seed, i);
    upload(local.address, staging, SPAN);
}

void check_written(int s, size_t count, size_t n_regions) {
    request asked = {s, count, n_regions, seed};
    char has_all_arrived;
    tell(&asked, sizeof asked);
    hear(&has_all_arrived, 1);
    CHECK(has_all_arrived);
}
