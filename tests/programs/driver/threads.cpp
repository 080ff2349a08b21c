// Many threads: their context stacks, the order of their calls, and calls that block.
#include "support.h"

// Several times what a driver queues before a launch blocks.
constexpr uint32_t BACKLOG = 2000;

static void count_up(CUstream stream, CUdeviceptr word) {
    CHECK(Affine{word, word, 1, 1, 1}.launch(stream));
}

// This thread queues launches behind a gate that `close` puts into the stream. Another waits until
// they have all been issued or make no more progress, and then calls `open`.
template <class Close, class Open> static void check_gate(Close close, Open open) {
    CUstream stream = new_stream(), other = new_stream();
    CUdeviceptr word = new_word(0);
    uint32_t issued = 0;
    close(stream);
    Thread opener([&] {
        CHECK(cuCtxSetCurrent(context));
        for (uint32_t before = 0, now;; before = now) {
            linger();
            now = __atomic_load_n(&issued, __ATOMIC_ACQUIRE);
            if (now > 0 && now == before) break;
        }
        open(other);
    });
    for (uint32_t i = 0; i < BACKLOG; i++) {
        count_up(stream, word);
        __atomic_store_n(&issued, i + 1, __ATOMIC_RELEASE);
    }
    EXPECT_EQ(word_after(stream, word), BACKLOG);
}

static auto wait_for_value(CUdeviceptr flag) {
    return [=](CUstream in) { CHECK(cuStreamWaitValue32(in, flag, 1, CU_STREAM_WAIT_VALUE_EQ)); };
}

CASE(a_gate_opened_by_a_write_in_another_stream) {
    start();
    CUdeviceptr flag = new_word(0);
    check_gate(wait_for_value(flag),
               [&](CUstream in) { CHECK(cuStreamWriteValue32(in, flag, 1, 0)); });
}

CASE(a_gate_opened_by_a_launch_in_another_stream) {
    start();
    CUdeviceptr flag = new_word(0);
    check_gate(wait_for_value(flag), [&](CUstream in) { count_up(in, flag); });
}

CASE(a_gate_opened_by_a_pageable_copy_in_a_new_stream) {
    if (getenv("CHECK_ON_NVIDIA")) SKIP("NVIDIA's driver itself never returns from this");
    start();
    CUdeviceptr flag = new_word(0);
    check_gate(wait_for_value(flag), [&](CUstream) {
        uint32_t one = 1;
        CHECK(cuMemcpyHtoDAsync(flag, &one, 4, new_stream()));
    });
}

CASE(a_gate_opened_after_stream_ordered_allocation) {
    start();
    REQUIRE(MEMORY_POOLS_SUPPORTED);
    CUdeviceptr flag = new_word(0);
    check_gate(wait_for_value(flag), [&](CUstream in) {
        CUdeviceptr scratch;
        CHECK(cuMemAllocAsync(&scratch, 4, in));
        CHECK(cuMemsetD32Async(scratch, 1, 1, in));
        CHECK(cuMemFreeAsync(scratch, in));
        count_up(in, flag);
    });
}

CASE(a_spinning_kernel_released_by_a_memset) {
    start();
    CUdeviceptr flag = new_word(0);
    void *arguments[] = {&flag};
    check_gate(
        [&](CUstream in) { CHECK(launch_one(function_in(module, "wait_for"), in, arguments)); },
        [&](CUstream in) { CHECK(cuMemsetD32Async(flag, 1, 1, in)); });
}

CASE(a_gate_opened_by_the_host_after_a_round_trip) {
    start();
    REQUIRE_LIVE_HOST_MEMORY();
    uint32_t *flag = pinned();
    CUdeviceptr other_word = new_word(1);
    CUevent event = new_event();
    check_gate(wait_for_value(address_of(flag)), [&](CUstream in) {
        append(in, other_word, 2);
        CHECK(cuEventRecord(event, in));
        CHECK(cuEventSynchronize(event));
        EXPECT_EQ(word_after(in, other_word), 12);
        __atomic_store_n(flag, 1, __ATOMIC_RELEASE);
    });
}

CASE(a_host_function_released_after_a_round_trip) {
    start();
    Gate *gate;
    CUdeviceptr other_word = new_word(1);
    check_gate([&](CUstream in) { gate = new Gate(in); },
               [&](CUstream in) {
                   EXPECT_EQ(word_after(in, other_word), 1);
                   gate->open();
               });
}

CASE(a_thread_that_waits_holds_up_no_other) {
    start();
    CUstream held = new_stream(), other = new_stream();
    CUevent event = new_event();
    CUdeviceptr word = new_word(0), flag = new_word(0);
    wait_for_value(flag)(held);
    CHECK(cuEventRecord(event, held));
    in_parallel(4, [&](int role) {
        CHECK(cuCtxSetCurrent(context));
        if (role == 0) CHECK(cuStreamSynchronize(held));
        if (role == 1) CHECK(cuEventSynchronize(event));
        if (role == 2) CHECK(cuCtxSynchronize());
        if (role == 3) {
            linger();
            append(other, word, 1);
            EXPECT_EQ(word_after(other, word), 1);
            CHECK(cuStreamWriteValue32(other, flag, 1, 0));
        } else {
            EXPECT_EQ(value_at(word), 1);
        }
    });
}

// The threads take turns, so their calls have one order, in which each step's result differs.
template <class Step> static uint32_t take_turns(int threads, int turns, Step step) {
    Signal *may_go = new Signal[threads];
    may_go[0].raise();
    in_parallel(threads, [&](int self) {
        CHECK(cuCtxSetCurrent(context));
        for (int turn = self; turn < turns; turn += threads) {
            may_go[self].wait();
            step(self, turn);
            may_go[(self + 1) % threads].raise();
        }
    });
    uint32_t expected = 0;
    for (int turn = 0; turn < turns; turn++) expected = expected * 3 + turn;
    return expected;
}

CASE(calls_from_several_threads_keep_their_order_in_one_stream) {
    start();
    CUstream stream = new_stream();
    CUdeviceptr word = new_word(0);
    uint32_t expected = take_turns(
        3, 1500, [&](int, uint32_t turn) { CHECK(Affine{word, word, 1, 3, turn}.launch(stream)); });
    EXPECT_EQ(word_after(stream, word), expected);
}

CASE(threads_that_are_busy_between_their_turns_keep_their_order_too) {
    start();
    const uint32_t turns = 3000;
    CUstream shared = new_stream();
    CUdeviceptr words = allocate(16 * KiB);
    uint32_t *seen = pinned(turns), next = 0;
    in_parallel(2, [&](int self) {
        CHECK(cuCtxSetCurrent(context));
        CUstream own = new_stream();
        CUevent event = new_event(CU_EVENT_DISABLE_TIMING);
        Bytes pageable(16 * KiB);
        for (uint32_t turn = self; turn < turns; turn += 2) {
            while (__atomic_load_n(&next, __ATOMIC_ACQUIRE) != turn) {
                CHECK(cuEventRecord(event, own));
                sched_yield();
            }
            CHECK(cuMemcpyDtoHAsync(seen + turn, words, 4, shared));
            *(uint32_t *)pageable.data = turn + 1;
            CHECK(cuMemcpyHtoDAsync(words, pageable.data, pageable.size, shared));
            __atomic_store_n(&next, turn + 1, __ATOMIC_RELEASE);
        }
    });
    CHECK(cuStreamSynchronize(shared));
    for (uint32_t turn = 1; turn < turns; turn++) EXPECT_EQ(seen[turn], turn);
}

CASE(an_event_in_a_graph_behind_a_backlog_is_recorded_for_other_threads) {
    start();
    CUstream stream = new_stream();
    CUevent event = new_event();
    CUgraph graph;
    CUgraphNode node;
    CUgraphExec executable;
    uint32_t *word = pinned();
    CHECK(cuGraphCreate(&graph, 0));
    CHECK(cuGraphAddEventRecordNode(&node, graph, nullptr, 0, event));
    CHECK(cuGraphInstantiate(&executable, graph, 0));
    CHECK(cuGraphLaunch(executable, stream));
    Gate gate(stream);
    Thread opener([&] {
        usleep(200000);
        gate.open();
    });
    // Just enough to block a driver, so that a layer with a queue of its own takes the rest.
    for (uint32_t i = 0; i < 1100; i++) count_up(stream, address_of(word));
    CHECK(cuGraphLaunch(executable, stream));
    Thread([&] {
        CHECK(cuCtxSetCurrent(context));
        CHECK(cuEventSynchronize(event));
        EXPECT_EQ(*word, 1100);
    });
}

CASE(an_event_recorded_by_one_thread_is_awaited_by_the_next) {
    start();
    CUstream streams[] = {new_stream(), new_stream(), new_stream()};
    CUdeviceptr word = new_word(0);
    CUevent latest = new_event();
    uint32_t expected = take_turns(3, 600, [&](int self, uint32_t turn) {
        CHECK(cuStreamWaitEvent(streams[self], latest, 0));
        CHECK(cuEventDestroy(latest));
        CHECK(Affine{word, word, 1, 3, turn}.launch(streams[self]));
        CHECK(cuEventRecord(latest = new_event(), streams[self]));
    });
    CHECK(cuEventSynchronize(latest));
    EXPECT_EQ(value_at(word), expected);
}

CASE(blocking_streams_of_several_threads_meet_in_the_legacy_stream) {
    start();
    CUstream streams[] = {new_stream(CU_STREAM_DEFAULT), nullptr, CU_STREAM_PER_THREAD, nullptr};
    CUdeviceptr word = new_word(0);
    uint32_t expected = take_turns(4, 800, [&](int self, uint32_t turn) {
        CHECK(Affine{word, word, 1, 3, turn}.launch(streams[self]));
    });
    EXPECT_EQ(value_at(word), expected);
}

CASE(a_wait_on_another_thread_covers_a_whole_backlog) {
    start();
    CUstream stream = new_stream();
    CUevent event = new_event();
    uint32_t *word = pinned();
    for (uint32_t way = 1; way <= 4; way++) {
        Gate gate(stream);
        Thread opener([&] {
            usleep(100000);
            gate.open();
        });
        for (uint32_t i = 0; i < BACKLOG; i++) count_up(stream, address_of(word));
        CHECK(cuEventRecord(event, stream));
        Thread([&] {
            CHECK(cuCtxSetCurrent(context));
            if (way == 1) CHECK(cuStreamSynchronize(stream));
            if (way == 2) CHECK(cuEventSynchronize(event));
            if (way == 3) CHECK(cuCtxSynchronize());
            if (way == 4)
                while (cuStreamQuery(stream) == CUDA_ERROR_NOT_READY) usleep(1000);
            EXPECT_EQ(*word, way * BACKLOG);
        });
    }
}

CASE(one_threads_pop_does_not_touch_anothers_stack) {
    start();
    in_parallel(2, [](int) {
        for (int round = 0; round < 10000; round++) {
            EXPECT_EQ(current_context(), nullptr);
            CHECK(cuCtxPushCurrent(context));
            CHECK(cuMemFree(allocate(64)));
            CHECK(cuCtxPopCurrent(nullptr));
        }
    });
    EXPECT_EQ(current_context(), context);
}

CASE(threads_switch_between_their_own_contexts_and_a_shared_one) {
    start();
    in_parallel(4, [](int self) {
        CUcontext own, owner;
        CHECK(cuCtxCreate(&own, 0, self % device_count()));
        CUfunction own_affine = function_in(load(common_ptx), "affine");
        for (uint32_t round = 0; round < 30; round++) {
            CUcontext chosen = round % 2 ? own : context;
            CHECK(cuCtxSetCurrent(chosen));
            CUdeviceptr word = new_word(round);
            append(nullptr, word, self, round % 2 ? own_affine : affine);
            EXPECT_EQ(value_at(word), round * 10 + self);
            CHECK(cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_CONTEXT, word));
            EXPECT_EQ(owner, chosen);
        }
        CHECK(cuCtxDestroy(own));
    });
}

CASE(a_hundred_threads_at_once_and_more_in_succession) {
    start();
    const int at_once = 100, rounds = 3;
    uint32_t *words = pinned(at_once);
    pthread_barrier_t all_started;
    pthread_barrier_init(&all_started, nullptr, at_once);
    for (int round = 0; round < rounds; round++)
        in_parallel(at_once, [&](int self) {
            CHECK(cuCtxSetCurrent(context));
            append(CU_STREAM_PER_THREAD, address_of(words + self), self);
            pthread_barrier_wait(&all_started);
            CHECK(cuStreamSynchronize(CU_STREAM_PER_THREAD));
        });
    for (int i = 0; i < at_once; i++) EXPECT_EQ(words[i], i * 111);
}
