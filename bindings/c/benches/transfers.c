// Reads of the exporter's memory, and the events and notifications that report them.
#include <sched.h>

#include "bench.h"

// Each side has `n` slots of two blocks, in LAYERS layers. Only a slot's first block is copied, so
// that no two can be merged.
enum { BLOCK = 256, SLOT = 2 * BLOCK, LAYERS = 5 };

static uint64_t local;
static uint8_t host[MAX_N * SLOT];

static size_t slots_in_use(void) { return n / LAYERS * LAYERS; }

// Checks that each slot's first block has arrived, and clears it for the next row.
static void check_arrived(void) {
  if (!is_first_round) return;
  CU(cuMemcpyDtoH_v2(host, local, n * SLOT));
  FOR(slots_in_use()) CHECK(host[i * SLOT] == mark(i) && host[i * SLOT + BLOCK - 1] == mark(i));
  upload(local, memset(host, 0, n * SLOT), n * SLOT);
}

static void run_and_free(cic_transfer *t) {
  OK(cic_transfer_post(t, CIC_NO_STREAM));
  OK(cic_transfer_wait(t, PATIENCE_MS));
  cic_transfer_free(t);
}

static void time_runs_and_pages(size_t count, const uint32_t *pages) {
  size_t per_layer = count / LAYERS;
  cic_transfer *t;
  cic_strided run = {{local, 0, BLOCK, 0}, count, SLOT, SLOT};
  TIME("`transfer_prepare_strided`, post, wait", count,
       OK(cic_transfer_prepare_strided(CIC_READ, 0, KEYS, 1, &run, 1, &t)); run_and_free(t));
  check_arrived();

  cic_layer layers[LAYERS];
  FOR(LAYERS) layers[i] = (cic_layer){local + i * per_layer * SLOT, per_layer * SLOT};
  cic_pages list = {BLOCK, layers, LAYERS, pages, pages, per_layer};
  TIME("`transfer_prepare_pages`, post, wait", count,
       OK(cic_transfer_prepare_pages(CIC_READ, 0, KEYS + 1, LAYERS, &list, &t)); run_and_free(t));
  check_arrived();
}

static void time_array_pages(size_t count, const uint32_t *pages) {
  size_t per_layer = count / LAYERS;
  const int64_t shape[] = {2 * per_layer, 2, BLOCK / 4};
  cic_layout layout = {.n_dims = 3, .shape = shape};
  OK(cic_dtype_named("float16", &layout.dtype));
  cic_array_key *theirs[LAYERS];
  cic_local_array ours[LAYERS];
  FOR(LAYERS) {
    OK(cic_array_key_new(keys[1 + i], &layout, &theirs[i]));
    ours[i] = (cic_local_array){local + i * per_layer * SLOT, layout};
  }
  cic_local_pages *checked;
  cic_transfer *t;
  OK(cic_local_pages_new(0, ours, LAYERS, 0, CIC_NO_AXIS, &checked));
  TIME("`transfer_prepare_array_pages`, post, wait", count,
       OK(cic_transfer_prepare_array_pages(CIC_READ, (const cic_array_key **)theirs, LAYERS, checked,
                                           pages, per_layer, pages, per_layer, &t));
       run_and_free(t));
  check_arrived();
  cic_local_pages_free(checked);
  FOR(LAYERS) cic_array_key_free(theirs[i]);
}

static void time_arrays(size_t count) {
  static cic_array_key *theirs[MAX_N];
  static cic_local_array ours[MAX_N];
  static char text[MAX_N][32];
  static const char *names[MAX_N];
  const cic_array_key **list = (const cic_array_key **)theirs;
  const int64_t shape[] = {count, 2, 2, BLOCK / 4};
  cic_layout all = {.n_dims = 4, .shape = shape};
  OK(cic_dtype_named("float16", &all.dtype));
  cic_layout one = {.dtype = all.dtype, .n_dims = 2, .shape = shape + 2};
  FOR(count) {
    ours[i] = (cic_local_array){local + i * SLOT, one};
    snprintf(text[i], sizeof text[i], "layers.%u.weight", (unsigned)i);
    names[i] = text[i];
  }
  cic_array_key *whole;
  cic_transfer *t;
  OK(cic_array_key_new(keys[0], &all, &whole));
  EACH("`array_key_index`", count, cic_subscript at[2] = {{CIC_INDEX_AT, i, 0, 0}};
       OK(cic_array_key_index(whole, at, 2, &theirs[i])));
  TIME("`transfer_prepare_arrays`, post, wait", count,
       OK(cic_transfer_prepare_arrays(CIC_READ, 0, list, ours, count, &t)); run_and_free(t));
  check_arrived();
  TIME("`transfer_prepare_named`, post, wait", count,
       OK(cic_transfer_prepare_named(CIC_READ, 0, names, list, count, names, ours, count, &t));
       run_and_free(t));
  check_arrived();
  FOR(count) cic_array_key_free(theirs[i]);
  cic_array_key_free(whole);
}

static void drain(cic_queue *queue, size_t count) {
  cic_done done;
  for (size_t seen = 0; seen < count; seen += done.n_tags) {
    OK(cic_queue_poll(queue, &done));
    OK(done.status);
    CHECK(done.n_tags == 0 || done.tags[0] == seen);
  }
}

static void time_queue(size_t count) {
  static cic_queue *queue;
  if (!queue) OK(cic_queue_new(&queue));
  TIME("`queue_push`, poll", count,
       FOR(count) OK(cic_queue_push(queue, CIC_READ, 0, local + i * SLOT, keys[0], i * SLOT, BLOCK, i));
       drain(queue, count));
  check_arrived();
}

// Gives the importer `keys[0]` for all the exporter's slots, and one more key for each layer.
static void begin(void) {
  size_t layer = n / LAYERS * SLOT;
  FOR(n) memset(host + i * SLOT, is_exporter ? mark(i) : 0, SLOT);
  upload(local = allocate(n * SLOT), host, n * SLOT);
  if (is_exporter) offer(0, local, n * SLOT, 0);
  meet();
  if (is_exporter) return;
  take_key(0);
  check_key(0, mark(0));
  FOR(LAYERS) OK(cic_key_slice(keys[0], i * layer, layer, &keys[1 + i]));
  if (!is_first_round) simulate("no_bytes");
}

static void end(void) {
  simulate("reset");
  if (!is_exporter) FOR(1 + LAYERS) cic_key_free(keys[i]);
  meet();
  if (is_exporter) cic_registration_free(registrations[0]);
  CU(cuMemFree_v2(local));
}

void time_transfers(void) {
  static uint32_t pages[MAX_N / LAYERS];
  size_t count = slots_in_use();
  FOR(count / LAYERS) pages[i] = 2 * i;
  begin();
  if (!is_exporter) {
    time_runs_and_pages(count, pages);
    time_array_pages(count, pages);
    time_arrays(count);
    time_queue(count);
  }
  end();
}

void time_events(void) {
  cic_ipc_event *ready;
  begin();
  if (is_exporter) {
    OK(cic_ipc_event_new(0, &ready));
    OK(cic_ipc_event_pack(ready, slots[1].bytes, SLOT_CAP, &slots[1].len));
    EACH("`ipc_event_record` *", n / 10, OK(cic_ipc_event_record(ready, stream)));
    CU(cuStreamSynchronize(stream));
  }
  meet();
  if (!is_exporter) {
    OK(cic_ipc_event_open(slots[1].bytes, slots[1].len, 0, &ready));
    EACH("`ipc_event_hold_back` *", n / 10, OK(cic_ipc_event_hold_back(ready, stream)));
    CU(cuStreamSynchronize(stream));

    cic_block block = {local, 0, BLOCK, 0};
    cic_transfer *t;
    cic_event event;
    while (cic_events_next(0, &event) == CIC_OK) continue;
    OK(cic_transfer_prepare(CIC_READ, 0, KEYS, 1, &block, 1, &t));
    EACH("A post with a report, `events_next` *", n / 10,
         cic_post post = {.after_stream = CIC_NO_STREAM, .report = true, .tag = i};
         OK(cic_transfer_post_with(t, &post)); OK(cic_events_next(PATIENCE_MS, &event));
         CHECK(event.what == CIC_EVENT_TRANSFER_DONE && event.tag == i && event.status == CIC_OK));
    cic_transfer_free(t);
  }
  end();
  cic_ipc_event_free(ready);
}

// Polls for the message `i`. If that takes long, the sender probably needs this core.
static void receive(cic_mailbox *mailbox, size_t i) {
  cic_notification note;
  cic_status status;
  for (int polls = 1; (status = cic_mailbox_receive(mailbox, 0, &note)) == CIC_ERROR_TIMEOUT; polls++) {
    if (polls % 256 == 0) sched_yield();
  }
  OK(status);
  CHECK(note.len == sizeof i && memcmp(note.bytes, &i, sizeof i) == 0);
  cic_notification_free(&note);
}

static void send(cic_notifier *to, size_t i) { OK(cic_notifier_send(to, &i, sizeof i, PATIENCE_MS)); }

void time_notifications(void) {
  cic_mailbox *mailbox;
  cic_notifier *notifier;
  packed *ours = &slots[is_exporter], *theirs = &slots[!is_exporter];
  OK(cic_mailbox_new(&mailbox));
  OK(cic_mailbox_pack(mailbox, ours->bytes, SLOT_CAP, &ours->len));
  meet();
  OK(cic_notifier_connect(theirs->bytes, theirs->len, &notifier));
  meet();
  if (is_exporter) {
    FOR(n / 10) receive(mailbox, i), send(notifier, i);
    FOR(n) send(notifier, i);
  } else {
    EACH("A notification there and back *", n / 10, send(notifier, i); receive(mailbox, i));
    EACH("A notification in a burst", n, receive(mailbox, i));
  }
  meet();
  cic_notifier_free(notifier);
  cic_mailbox_free(mailbox);
}
