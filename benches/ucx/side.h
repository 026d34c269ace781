/* What the comparison asks of each library. Any failure ends the program. */
#pragma once

#include "../../testkit/c/testkit.h"

/* One allocation of the exporter's. */
typedef struct {
    uint64_t address;
    size_t len;
    size_t key_len;
    _Alignas(8) unsigned char key[256];
} region;

/* Each loop is inside the side, so that no indirect call is timed. `order` indexes the regions. */
typedef struct {
    const char *name;
    void (*start)(void);
    /* Registers, fills in the key, and with `keep` leaves the registration in place. */
    void (*register_and_pack)(region *own, size_t times, int keep);
    /* Takes the exporter's regions and parses their keys. */
    void (*adopt)(const region *regions, size_t count, pid_t exporter);
    /* Each returns the last pointer. */
    uint64_t (*map_and_unmap)(const uint32_t *order, size_t count);
    uint64_t (*from_bytes)(const uint32_t *order, size_t count);
    /* Writes blocks to the regions from `first` on, to completion, `times` times. */
    void (*write)(size_t first, size_t regions, const cic_block *blocks, size_t count, size_t times);
    /* Like `write`, with whatever can be done ahead done by the call with `times` of 0. */
    void (*write_again)(size_t first, size_t regions, const cic_block *blocks, size_t count, size_t times);
    void (*write_one)(size_t first, size_t regions, const cic_block *blocks, size_t count, size_t times);
} side;

extern const side ucx_side, cic_side;

/* UCX makes progress after this many puts. The comparison picks the value that suits it best. */
extern size_t ucx_window;
