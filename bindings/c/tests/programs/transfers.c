// Copies, and the signals around them.
#include "story.h"

static uint64_t zeroed_memory(void) {
  static const uint8_t zeros[MIB];
  uint64_t ptr = allocate(MIB);
  upload(ptr, zeros, MIB);
  return ptr;
}

static void run_and_free(cic_transfer *t) {
  OK(cic_transfer_post(t, CIC_NO_STREAM));
  OK(cic_transfer_wait(t, CIC_FOREVER));
  cic_transfer_free(t);
}

static void export_and_expect_writes(void) {
  start_cuda();
  cic_buffer *buffer = patterned_buffer(CIC_KIND_ANY);
  tell_key(key_of(buffer));
  meet();
  CHECK(holds_pattern(cic_buffer_ptr(buffer) + 50000, 100, 10));
  CHECK(holds_pattern(cic_buffer_ptr(buffer) + 4096, 100, 10));
  cic_buffer_free(buffer);
}

void blocks_runs_and_pages_land_where_they_should(void) {
  start_peer(export_and_expect_writes);
  start_cuda();
  cic_key *whole = hear_key(), *slice;
  OK(cic_key_slice(whole, 4096, 4096, &slice));
  const cic_key *keys[] = {whole, slice};
  cic_transfer *t;

  uint64_t local = 0;
  for (int method = CIC_METHOD_BATCH; method <= CIC_METHOD_KERNEL; method++) {
    int used;
    local = zeroed_memory();
    cic_block blocks[] = {{local, 100, 10, 0}, {local + 64, 3, 20, 1}};
    OK(cic_transfer_prepare(CIC_READ, 0, keys, 2, blocks, 2, &t));
    OK(cic_transfer_set_method(t, method, &used));
    run_and_free(t);
    CHECK(used == method && holds_pattern(local, 100, 10) && holds_pattern(local + 64, 4099, 20));
  }

  cic_strided run = {{local + 1000, 7, 16, 0}, .count = 3, .local_stride = 32, .remote_stride = 99};
  OK(cic_transfer_prepare_strided(CIC_READ, 0, keys, 1, &run, 1, &t));
  run_and_free(t);
  CHECK(holds_pattern(local + 1000, 7, 16) && holds_pattern(local + 1064, 7 + 198, 16));

  cic_layer layers[] = {{local + 8192, 1024}, {local + 16384, 1024}};
  cic_pages pages = {256, layers, 2, (uint32_t[]){3, 0}, (uint32_t[]){1, 9}, 2};
  OK(cic_transfer_prepare_pages(CIC_READ, 0, keys, 2, &pages, &t));
  run_and_free(t);
  CHECK(holds_pattern(local + 8192 + 768, 256, 256));
  CHECK(holds_pattern(local + 16384, 4096 + 9 * 256, 256));

  cic_block same_place[] = {{local + 20000, 0, 20, 0}, {local + 20000, 77, 10, 0}};
  OK(cic_transfer_prepare(CIC_READ, 0, keys, 1, same_place, 2, &t));
  run_and_free(t);
  CHECK(holds_pattern(local + 20000, 77, 10) && holds_pattern(local + 20010, 10, 10));

  OK(cic_read(slice, 0, local + 32768, NULL, PATIENCE_MS));
  CHECK(holds_pattern(local + 32768, 4096, 4096));
  OK(cic_write(slice, 0, local, CIC_NO_STREAM, PATIENCE_MS));
  OK(cic_transfer_prepare(CIC_WRITE, 0, keys, 1, &(cic_block){local, 50000, 10, 0}, 1, &t));
  cic_key_free(whole);
  cic_key_free(slice);
  run_and_free(t);
  meet();
  join_peer();
}

void a_transfer_keeps_its_order_and_its_guard(void) {
  static int released;
  void *before = start_cuda(), *after = start_cuda();
  cic_buffer *buffer = patterned_buffer(CIC_KIND_ANY);
  const cic_key *key = key_of(buffer);
  uint64_t local = zeroed_memory();
  cic_transfer *t;
  bool done;
  OK(cic_transfer_prepare(CIC_READ, 0, &key, 1, &(cic_block){local, 0, 64, 0}, 1, &t));
  OK(cic_transfer_keep_alive(t, count_up, &released));

  close_gate(before);
  OK(cic_transfer_post(t, before));
  OK(cic_transfer_hold_back(t, after));
  CU(cuMemcpyDtoDAsync_v2(local + 64, local, 64, after));
  GIVES(TIMEOUT, cic_transfer_wait(t, 0));
  GIVES(TIMEOUT, cic_transfer_wait(t, 20));
  GIVES(BUSY, cic_transfer_post(t, CIC_NO_STREAM));
  OK(cic_transfer_is_done(t, &done)), CHECK(!done);
  open_gate();
  CU(cuStreamSynchronize(after));
  OK(cic_transfer_is_done(t, &done)), CHECK(done);
  CHECK(holds_pattern(local + 64, 0, 64));

  close_gate(before);
  OK(cic_transfer_post(t, before));
  cic_transfer_free(t);
  CHECK(count_of(&released) == 0);
  open_gate();
  EVENTUALLY(count_of(&released) == 1);
  cic_buffer_free(buffer);
}

static void produce_and_await_notes(void) {
  void *stream = start_cuda();
  cic_buffer *buffer = patterned_buffer(CIC_KIND_ANY);
  cic_mailbox *mailbox;
  cic_ipc_event *event;
  cic_notification note;
  cic_peer_id own, consumer;
  char bytes[CIC_KEY_CAP];
  size_t len;
  int fd;
  OK(cic_mailbox_new(&mailbox));
  OK(cic_mailbox_fd(mailbox, &fd));
  GIVES(TIMEOUT, cic_mailbox_receive(mailbox, 1, &note));
  CHECK(!is_readable(fd, 0));
  OK(cic_ipc_event_new(0, &event));
  close_gate(stream);
  CU(cuMemcpyDtoDAsync_v2(cic_buffer_ptr(buffer), cic_buffer_ptr(buffer) + 100, 64, stream));
  OK(cic_ipc_event_record(event, stream));

  tell_key(key_of(buffer));
  OK(cic_ipc_event_pack(event, bytes, sizeof bytes, &len)), tell(bytes, len);
  OK(cic_mailbox_pack(mailbox, bytes, sizeof bytes, &len)), tell(bytes, len);
  OK(cic_own_id(&own));
  OK(cic_address_peer(bytes, len, &consumer)), CHECK(SAME(own, consumer));
  hear(&consumer, sizeof consumer);

  CHECK(is_readable(fd, PATIENCE_MS));
  OK(cic_mailbox_receive(mailbox, 0, &note));
  CHECK(note.len == 0 && SAME(note.from, consumer));
  cic_notification_free(&note);
  open_gate();
  OK(cic_mailbox_receive(mailbox, PATIENCE_MS, &note));
  CHECK(note.len == 4 && memcmp(note.bytes, "read", 4) == 0);
  cic_notification_free(&note);
  cic_notification_free(&note);
  meet();
  cic_mailbox_free(mailbox);
  meet();
  cic_ipc_event_free(event);
  cic_buffer_free(buffer);
}

void a_post_waits_for_the_producer_and_tells_both_sides(void) {
  static char too_long[CIC_MAX_NOTIFICATION + 1];
  start_peer(produce_and_await_notes);
  void *stream = start_cuda();
  uint64_t local = zeroed_memory();
  cic_key *key = hear_key();
  cic_ipc_event *event;
  cic_notifier *notifier;
  cic_transfer *t;
  cic_peer_id own;
  char bytes[CIC_KEY_CAP];
  bool done;
  int fd;
  OK(cic_events_fd(&fd));
  OK(cic_ipc_event_open(bytes, hear(bytes, sizeof bytes), 0, &event));
  OK(cic_notifier_connect(bytes, hear(bytes, sizeof bytes), &notifier));
  OK(cic_own_id(&own)), tell(&own, sizeof own);

  cic_block block = {local, 0, 64, 0};
  cic_post post = {CIC_NO_STREAM, event, notifier, "read", 4, .report = true, .tag = 77};
  OK(cic_transfer_prepare(CIC_READ, 0, (const cic_key *[]){key}, 1, &block, 1, &t));
  OK(cic_transfer_post_with(t, &post));
  GIVES(TIMEOUT, cic_transfer_wait(t, 20));
  OK(cic_ipc_event_is_done(event, &done)), CHECK(!done);
  OK(cic_ipc_event_hold_back(event, stream));
  GIVES(LIMIT, cic_notifier_send(notifier, too_long, sizeof too_long, 0));
  OK(cic_notifier_send(notifier, NULL, 0, 0));
  CU(cuStreamSynchronize(stream));
  OK(cic_ipc_event_is_done(event, &done)), CHECK(done);

  cic_event end = await_event(CIC_EVENT_TRANSFER_DONE);
  CHECK(end.tag == 77 && end.status == CIC_OK && holds_pattern(local, 100, 64));
  meet();
  EVENTUALLY(cic_notifier_send(notifier, "x", 1, 0) == CIC_ERROR_REVOKED);
  cic_transfer_free(t);
  cic_ipc_event_free(event);
  cic_notifier_free(notifier);
  cic_key_free(key);
  meet();
  join_peer();
}

static void export_until_told(void) {
  start_cuda();
  cic_buffer *buffer = patterned_buffer(CIC_KIND_ANY);
  tell_key(key_of(buffer));
  meet();
  cic_buffer_free(buffer);
  meet();
  meet();
}

static cic_done await_done(cic_queue *q) {
  for (;;) {
    cic_done done;
    bool may_sleep;
    int fd;
    OK(cic_queue_poll(q, &done));
    if (done.n_tags) return done;
    OK(cic_queue_arm(q, &may_sleep));
    OK(cic_queue_fd(q, &fd));
    CHECK(!may_sleep || is_readable(fd, PATIENCE_MS));
  }
}

void a_queue_reports_its_tags_in_order(void) {
  start_peer(export_until_told);
  start_cuda();
  cic_key *key = hear_key();
  uint64_t local = zeroed_memory();
  cic_queue *q;
  bool is_busy, is_flushed;
  OK(cic_queue_new(&q));
  GIVES(OUT_OF_RANGE, cic_queue_push(q, CIC_READ, 0, local, key, 8, UINT64_MAX, 0));
  GIVES(INVALID_ARGUMENT, cic_queue_push(q, 2, 0, local, key, 0, 8, 0));
  GIVES(INVALID_ARGUMENT, cic_queue_push(NULL, CIC_READ, 0, local, key, 0, 8, 0));
  OK(cic_queue_push(q, CIC_READ, 0, local, key, 100, 8, 1));
  OK(cic_queue_push(q, CIC_READ, 0, local, key, 200, 8, 2));
  OK(cic_queue_fence(q));
  OK(cic_queue_submit(q));
  cic_done done = await_done(q);
  CHECK(done.status == CIC_OK && done.n_tags == 2 && done.tags[0] == 1 && done.tags[1] == 2);
  CHECK(holds_pattern(local, 200, 8));
  meet();
  meet();
  OK(cic_queue_push(q, CIC_WRITE, 0, local, key, 0, 8, 3));
  OK(cic_queue_flush(q, &done.exporter, 4, &is_flushed)), CHECK(!is_flushed);
  for (uint64_t tag = 3; tag <= 4; tag++) {
    done = await_done(q);
    CHECK(done.status == CIC_ERROR_REVOKED && done.n_tags == 1 && done.tags[0] == tag);
  }
  OK(cic_queue_poll(q, &done)), CHECK(done.n_tags == 0);
  OK(cic_queue_is_busy(q, NULL, &is_busy)), CHECK(!is_busy);
  cic_queue_free(q);
  cic_key_free(key);
  meet();
  join_peer();
}
