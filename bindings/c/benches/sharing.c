// Keys, shares, sleep and buffers: the calls that hand memory over and take it back.
#include "bench.h"

// Each item is the first half of a legacy allocation, as in a caching allocator.
static cic_range ranges[MAX_N];

static void allocate_ranges(void) {
  for (size_t i = 0; is_exporter && i < n; i++) {
    if (ranges[i].ptr) continue;
    ranges[i] = (cic_range){allocate(2 * SMALL), SMALL};
    set_byte(ranges[i].ptr, mark(i));
  }
}

static void offer_range(size_t i) { offer(i, ranges[i].ptr, SMALL, 0); }

static void offer_by_key_for(size_t i) {
  OK(cic_key_for(ranges[i].ptr, SMALL, &keys[i]));
  OK(cic_key_pack(keys[i], slots[i].bytes, SLOT_CAP, &slots[i].len));
  cic_key_free(keys[i]);
}

// Has the importer map the offered keys, and leave them idle.
static void let_importer_map(void) {
  meet();
  if (!is_exporter) {
    FOR(n) take_key(i);
    OK(cic_prefetch(KEYS, n, 0));
    check_key(n - 1, mark(n - 1));
    FOR(n) cic_key_free(keys[i]);
  }
  meet();
}

static void expect_nothing_mapped(void) {
  meet();
  CHECK(stats().bytes == 0);
  meet();
}

// Asks seldom, since the asking takes time in proportion to the entries.
static void await_entries(size_t count) {
  while (stats().regions != count) usleep(100 + n / 4);
}

static void time_cache(void) {
  cic_mapping mapping;
  cic_released released;
  cic_working_set *set;
  EACH("`key_unpack`", n, take_key(i));
  TIME("`prefetch`", n, OK(cic_prefetch(KEYS, n, 0)));
  FOR(n) check_key(i, mark(i));
  EACH("`map`, `unmap`: a hit", n, OK(cic_map(keys[i], 0, &mapping)); cic_unmap(&mapping));
  EACH("`map_packed`, `unmap`", n, OK(cic_map_packed(slots[i].bytes, slots[i].len, 0, &mapping));
       cic_unmap(&mapping));
  TIME("`stats`", n, CHECK(stats().regions == n));
  TIME("`trim`", n, OK(cic_trim(&released)));
  CHECK(released.closed == n);

  OK(cic_working_set_new(&set));
  OK(cic_working_set_add_device(set, 0));
  TIME("`working_set_add`, until mapped", n, FOR(n) OK(cic_working_set_add(set, keys[i]));
       await_entries(n));
  TIME("`working_set_remove`, until closed", n, FOR(n) OK(cic_working_set_remove(set, keys[i]));
       await_entries(0));
  cic_working_set_free(set);

  cic_key_info info;
  OK(cic_key_describe(keys[0], &info));
  EACH("`map`, `unmap`: a miss", n, OK(cic_map(keys[i], 0, &mapping)); cic_unmap(&mapping));
  TIME("`release_peer`", n, OK(cic_release_peer(&info.id.exporter, &released)));
  CHECK(released.closed == n);
  FOR(n) cic_key_free(keys[i]);
}

void time_keys(void) {
  allocate_ranges();
  if (is_exporter) {
    EACH("`register`, pack, free", n, offer_range(i); cic_registration_free(registrations[i]));
    EACH("`register`, pack, keep", n, offer_range(i));
  }
  meet();
  if (!is_exporter) time_cache();

  let_importer_map();
  if (is_exporter) {
    EACH("`revoke` from an importer", n, OK(cic_revoke(registrations[i], PATIENCE_MS)));
    FOR(n) cic_registration_free(registrations[i]), offer_range(i);
  }
  expect_nothing_mapped();

  let_importer_map();
  if (is_exporter) {
    TIME("`revoke_all`", n, OK(cic_revoke_all(registrations, n, PATIENCE_MS)));
    FOR(n) cic_registration_free(registrations[i]), offer_range(i);
  }
  expect_nothing_mapped();

  let_importer_map();
  if (is_exporter) {
    EACH("`registration_close`", n, OK(cic_registration_close(registrations[i])));
    TIME("`reclaim` after those", n, OK(cic_reclaim(PATIENCE_MS)));
  }
  expect_nothing_mapped();

  if (is_exporter) {
    size_t freed;
    EACH("`key_for`, pack: first", n, offer_by_key_for(i));
    EACH("`key_for`, pack: again", n, offer_by_key_for(i));
    TIME("`collect`", n, OK(cic_collect(&freed)));
    CHECK(freed == 0);
  }
  let_importer_map();
  if (is_exporter) TIME("`reclaim` after `key_for`", n, OK(cic_reclaim(PATIENCE_MS)));
  expect_nothing_mapped();
}

static void check_opened(const cic_opened *opened, size_t index, uint8_t byte) {
  cic_mapped_range range;
  OK(cic_opened_range(opened, index, &range));
  CHECK(byte_at(range.ptr) == byte);
}

static void await_release_of_shares(void) {
  meet();
  for (cic_share_counts counts; OK(cic_share_stats(&counts)), counts.live;) usleep(100);
  meet();
}

// The first round opens the allocations, and they stay open for the later ones.
static void time_one_large_share(void) {
  cic_shared *shared;
  cic_opened *opened;
  char *bytes = (char *)(slots + 1);
  if (is_exporter) {
    TIME("`share` of many ranges", n, OK(cic_share(ranges, n, NULL, NULL, NULL, &shared)));
    TIME("its `shared_pack`", n, OK(cic_shared_pack(shared, bytes, n * SLOT_CAP, &slots->len)));
    cic_shared_free(shared);
  }
  meet();
  if (!is_exporter) {
    size_t count;
    TIME("its `shared_unpack`", n, OK(cic_shared_unpack(bytes, slots->len, &shared)));
    TIME("its `shared_open`", n, OK(cic_shared_open(shared, 0, PATIENCE_MS, &opened)));
    FOR(n) check_opened(opened, i, mark(i));
    TIME("its `shared_keys`", n, OK(cic_shared_keys(shared, PATIENCE_MS, keys, n, &count)));
    check_key(n - 1, mark(n - 1));
    FOR(count) cic_key_free(keys[i]);
    TIME("its `opened_free`, `shared_free`", n, cic_opened_free(opened); cic_shared_free(shared));
  }
  await_release_of_shares();
}

static void time_many_small_shares(void) {
  static cic_opened *opened[MAX_N];
  cic_shared *shared;
  if (is_exporter) {
    EACH("`share` of one range, pack", n, OK(cic_share(&ranges[i], 1, NULL, NULL, NULL, &shared));
         OK(cic_shared_pack(shared, slots[i].bytes, SLOT_CAP, &slots[i].len));
         cic_shared_free(shared));
  }
  meet();
  if (!is_exporter) {
    EACH("its unpack, open", n, OK(cic_shared_unpack(slots[i].bytes, slots[i].len, &shared));
         OK(cic_shared_open(shared, 0, PATIENCE_MS, &opened[i])); cic_shared_free(shared));
    check_opened(opened[n - 1], 0, mark(n - 1));
    EACH("its `opened_free`", n / 2, cic_opened_free(opened[i]));
    EACH("its `opened_free_after`", n - n / 2, cic_opened_free_after(opened[n / 2 + i], stream));
  }
  await_release_of_shares();
}

void time_shares(void) {
  allocate_ranges();
  time_one_large_share();
  time_many_small_shares();
}

// Each item is a VMM chunk with a checked registration.
void time_sleep(void) {
  size_t count = n / 10;
  uint64_t base = is_exporter ? reserve(count) : 0;
  cic_mapping mapping;
  if (is_exporter) {
    FOR(count) map_chunk(base + i * CHUNK, 1), offer(i, base + i * CHUNK, CHUNK, CIC_REGISTER_CHECKED);
  }
  meet();
  if (!is_exporter) {
    FOR(count) take_key(i);
    TIME("`prefetch` of VMM chunks *", count, OK(cic_prefetch(KEYS, count, 0)));
    EACH("`map` of a checked key *", count, OK(cic_map(keys[i], 0, &mapping)); cic_unmap(&mapping));
  }
  meet();
  if (is_exporter) {
    FOR(count) swap_chunk(base + i * CHUNK, 2);
    EACH("`refresh` *", count, OK(cic_refresh(registrations[i], 0, CHUNK)));
  }
  meet();
  if (!is_exporter) FOR(count) check_key(i, 2);
  meet();
  if (is_exporter) {
    TIME("`suspend_all` *", count, OK(cic_suspend_all(registrations, count, PATIENCE_MS)));
    FOR(count) swap_chunk(base + i * CHUNK, 3);
    TIME("`resume_all` *", count, OK(cic_resume_all(registrations, count, PATIENCE_MS)));
  }
  meet();
  if (!is_exporter) {
    TIME("`prefetch` after that *", count, OK(cic_prefetch(KEYS, count, 0)));
    FOR(count) check_key(i, 3), cic_key_free(keys[i]);
  }
  meet();
  if (is_exporter) {
    FOR(count) cic_registration_free(registrations[i]), CU(cuMemUnmap(base + i * CHUNK, CHUNK));
    CU(cuMemAddressFree(base, count * CHUNK));
  }
}

void time_buffers(void) {
  static cic_buffer *buffers[MAX_N / 10];
  if (!is_exporter) return;
  size_t count = n / 10, found;
  EACH("`buffer_new` *", count, OK(cic_buffer_new(CIC_KIND_ANY, 0, SMALL, &buffers[i])));
  FOR(count) set_byte(cic_buffer_ptr(buffers[i]), 0);
  EACH("`buffer_write`, `buffer_read` *", count, OK(cic_buffer_write(buffers[i], 0, &i, sizeof i));
       OK(cic_buffer_read(buffers[i], 0, &found, sizeof found)); CHECK(found == i));
  EACH("`buffer_free` *", count, cic_buffer_free(buffers[i]));
}
