/* The two processes of the comparison, their memory, and the checks of its bytes. */
#pragma once

#include "side.h"

enum { SIDES = 2, BLOCK = 1024, MAX_BLOCKS = 100000 };

/* Each side has its own regions, so that neither finds one that the other has opened. */
enum {
    HIT_REGIONS = 4096,
    FIRST_FRESH = HIT_REGIONS, /* mapped once each, as misses */
    FRESH_REGIONS = 500,
    FIRST_WHOLE = FIRST_FRESH + FRESH_REGIONS, /* one region with room for every block */
    FIRST_PART = FIRST_WHOLE + 1,              /* and these share them out */
    PARTS = 64,
    REGIONS = FIRST_PART + PARTS,
};

extern const side *const sides[SIDES];
/* Memory of this process. */
extern region local;

/* Starts the exporter, and gives its regions to both sides. */
void fixture_start(void);
void fixture_stop(void);

/* Blocks in random order, with gaps on both sides so that none can be merged. */
const cic_block *scattered(size_t count, size_t regions);
void random_order(uint32_t *order, size_t count, uint32_t first, uint32_t regions);

/* Checks that `ptr` shows the start of this hit region. */
void check_mapping(int side, uint32_t index, uint64_t ptr);
/* Fills the local memory with bytes that it has not had before. */
void refill_local(void);
/* Has the exporter check that the blocks of `scattered` have arrived. */
void check_written(int side, size_t count, size_t regions);
