// Streams, events, memory operations and callbacks.
#include "support.h"

CASE(a_stream_describes_itself) {
    start();
    int least, greatest, priority;
    unsigned flags;
    unsigned long long ids[3];
    CUstream urgent, plain = new_stream(CU_STREAM_DEFAULT);
    CUcontext owner;
    CUgreenCtx green = (CUgreenCtx)&green;
    CUdevice where = -1;
    CHECK(cuCtxGetStreamPriorityRange(&least, &greatest));
    EXPECT(greatest <= least);
    CHECK(cuStreamCreateWithPriority(&urgent, CU_STREAM_NON_BLOCKING, greatest - 100));
    CHECK(cuStreamGetPriority(urgent, &priority));
    CHECK(cuStreamGetFlags(urgent, &flags));
    EXPECT(priority == greatest && flags == CU_STREAM_NON_BLOCKING);
    CHECK(cuStreamGetPriority(plain, &priority));
    CHECK(cuStreamGetFlags(plain, &flags));
    EXPECT(priority == 0 && flags == CU_STREAM_DEFAULT);
    CHECK(cuStreamGetId(urgent, &ids[0]));
    CHECK(cuStreamGetId(plain, &ids[1]));
    CHECK(cuStreamGetId(nullptr, &ids[2]));
    EXPECT(ids[0] != ids[1] && ids[1] != ids[2] && ids[0] != ids[2]);
    for (CUstream each : {plain, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD, CUstream{}}) {
        CHECK(cuStreamGetCtx(each, &owner));
        EXPECT_EQ(owner, context);
    }
    CHECK(cuStreamGetCtx_v2(urgent, &owner, &green));
    CHECK(cuStreamGetDevice(urgent, &where));
    EXPECT(owner == context && !green && where == device);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuStreamCreate(&plain, 0x100));
}

CASE(stream_attributes_are_kept_and_copied) {
    start();
    const auto policy = CU_STREAM_ATTRIBUTE_SYNCHRONIZATION_POLICY;
    CUstream first = new_stream(), second = new_stream();
    CUstreamAttrValue value = {}, seen = {};
    value.syncPolicy = CU_SYNC_POLICY_YIELD;
    CHECK(cuStreamSetAttribute(first, policy, &value));
    CHECK(cuStreamCopyAttributes(second, first));
    CHECK(cuStreamGetAttribute(second, policy, &seen));
    EXPECT_EQ(seen.syncPolicy, CU_SYNC_POLICY_YIELD);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE,
                 cuStreamSetAttribute(first, (CUstreamAttrID)999, &value));
}

CASE(the_legacy_stream_orders_against_blocking_streams_only) {
    start();
    CUstream before = new_stream(CU_STREAM_DEFAULT), after = new_stream(CU_STREAM_DEFAULT);
    CUstream independent = new_stream();
    CUdeviceptr word = new_word(0);
    Gate gate(before);
    append(before, word, 2);
    append(nullptr, word, 3);
    append(after, word, 4);
    append(CU_STREAM_LEGACY, word, 5);
    append(CU_STREAM_PER_THREAD, word, 6);
    linger();
    append(independent, word, 1);
    CHECK(cuStreamSynchronize(independent));
    for (CUstream held : {before, after, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD})
        EXPECT_ERROR(CUDA_ERROR_NOT_READY, cuStreamQuery(held));
    gate.open();
    EXPECT_EQ(value_at(word), 123456);
    CHECK(cuStreamQuery(before));
}

CASE(work_outlives_its_stream_and_its_event) {
    start();
    CUdeviceptr word = new_word(0);
    for (int version : {4000, 2000}) {
        CUstream first = new_stream(), second = new_stream();
        CUevent event = new_event();
        Gate gate(first);
        append(first, word, 1);
        CHECK(cuEventRecord(event, first));
        CHECK(cuStreamWaitEvent(second, event, 0));
        append(second, word, 2);
        if (version == 2000) gate.open();
        CHECK(call_version("cuEventDestroy", version, event));
        CHECK(call_version("cuStreamDestroy", version, first));
        gate.open();
        CHECK(cuStreamSynchronize(second));
        CHECK(cuStreamDestroy(second));
    }
    EXPECT_EQ(value_at(word), 1212);
}

CASE(a_wait_is_for_the_record_that_came_before_it) {
    start();
    CUstream first = new_stream(), second = new_stream(), idle = new_stream();
    CUdeviceptr word = new_word(0);
    CUevent event = new_event(CU_EVENT_DISABLE_TIMING);
    CHECK(cuEventQuery(event));
    CHECK(cuEventSynchronize(event));
    CHECK(cuStreamWaitEvent(second, event, 0));
    Gate gate(first);
    append(first, word, 1);
    CHECK(cuEventRecordWithFlags(event, first, CU_EVENT_RECORD_DEFAULT));
    EXPECT_ERROR(CUDA_ERROR_NOT_READY, cuEventQuery(event));
    CHECK(cuStreamWaitEvent(second, event, 0));
    CHECK(cuEventRecord(event, idle));
    CHECK(cuEventSynchronize(event));
    append(second, word, 2);
    linger();
    gate.open();
    EXPECT_EQ(word_after(second, word), 12);
}

CASE(events_time_what_lies_between_them) {
    start();
    CUstream stream = new_stream();
    CUevent begin = new_event(), end = new_event(CU_EVENT_BLOCKING_SYNC);
    CUevent untimed = new_event(CU_EVENT_DISABLE_TIMING);
    float elapsed, again;
    EXPECT_ERROR(CUDA_ERROR_INVALID_HANDLE, cuEventElapsedTime(&elapsed, begin, end));
    CHECK(cuEventRecord(begin, stream));
    CHECK(cuEventSynchronize(begin));
    Gate gate(stream);
    CHECK(cuEventRecord(untimed, stream));
    CHECK(cuEventRecord(end, stream));
    EXPECT_ERROR(CUDA_ERROR_NOT_READY, cuEventElapsedTime(&elapsed, begin, end));
    usleep(30000);
    gate.open();
    CHECK(cuEventSynchronize(end));
    CHECK(call_version("cuEventElapsedTime", 2000, &elapsed, begin, end));
    CHECK(call_version("cuEventElapsedTime", 12080, &again, begin, end));
    EXPECT(elapsed >= 29 && again >= 29);
    EXPECT_ERROR(CUDA_ERROR_INVALID_HANDLE, cuEventElapsedTime(&elapsed, begin, untimed));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuEventCreate(&untimed, CU_EVENT_INTERPROCESS));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuEventCreate(&untimed, 0x100));
}

// The stream must stay behind a wait while the value is `closed`, and pass it once it is `open`.
template <class T>
static void check_wait(int version, unsigned condition, T operand, T closed, T open) {
    const char *wait = sizeof(T) == 4 ? "cuStreamWaitValue32" : "cuStreamWaitValue64";
    const char *write = sizeof(T) == 4 ? "cuStreamWriteValue32" : "cuStreamWriteValue64";
    CUstream waiter = new_stream(), writer = new_stream();
    CUdeviceptr value = allocate(8);
    CHECK(call_version(write, version, writer, value, closed, 0u));
    CHECK(cuStreamSynchronize(writer));
    EXPECT_EQ(value_at<T>(value), closed);
    CHECK(call_version(wait, version, waiter, value, operand, condition));
    linger();
    EXPECT_ERROR(CUDA_ERROR_NOT_READY, cuStreamQuery(waiter));
    CHECK(call_version(write, version, writer, value, open, 0u));
    CHECK(cuStreamSynchronize(waiter));
}

CASE(a_stream_waits_for_a_value) {
    start();
    check_wait<uint32_t>(11070, CU_STREAM_WAIT_VALUE_EQ, 5, 6, 5);
    check_wait<uint32_t>(11070, CU_STREAM_WAIT_VALUE_GEQ, 5, 0xfffffff0, 6);
    check_wait<uint32_t>(11070, CU_STREAM_WAIT_VALUE_AND, 6, 9, 2);
    REQUIRE(CAN_USE_64_BIT_STREAM_MEM_OPS);
    check_wait<uint64_t>(11070, CU_STREAM_WAIT_VALUE_GEQ, 5ull << 32, 4ull << 32, 6ull << 32);
    REQUIRE(CAN_USE_STREAM_WAIT_VALUE_NOR);
    check_wait<uint32_t>(11070, CU_STREAM_WAIT_VALUE_NOR, 0xfffffffe, 1, 2);
}

static CUstreamBatchMemOpParams operation(CUstreamBatchMemOpType type, void *at, uint32_t value) {
    CUstreamBatchMemOpParams result = {};
    result.waitValue = {type, address_of(at), {value}, 0, 0};
    return result;
}

static void check_batch(int version) {
    CUstream stream = new_stream();
    volatile uint32_t *words = pinned(3);
    CUstreamBatchMemOpParams batch[] = {
        operation(CU_STREAM_MEM_OP_WRITE_VALUE_32, (void *)words, 1),
        operation(CU_STREAM_MEM_OP_WAIT_VALUE_32, (void *)(words + 1), 2),
        operation(CU_STREAM_MEM_OP_WRITE_VALUE_32, (void *)(words + 2), 3)};
    CHECK(call_version("cuStreamBatchMemOp", version, stream, 3u, batch, 0u));
    // A remote device's writes arrive with a query.
    while (cuStreamQuery(stream) == CUDA_ERROR_NOT_READY && words[0] != 1) usleep(100);
    linger();
    EXPECT_ERROR(CUDA_ERROR_NOT_READY, cuStreamQuery(stream));
    EXPECT_EQ(words[2], 0);
    words[1] = 2;
    CHECK(cuStreamSynchronize(stream));
    EXPECT_EQ(words[2], 3);
}

CASE(a_batch_of_memory_operations_runs_in_order) {
    start();
    check_batch(11070);
}

CASE(memory_operations_have_older_forms) {
    start();
    REQUIRE(CAN_USE_STREAM_MEM_OPS_V1);
    check_wait<uint32_t>(8000, CU_STREAM_WAIT_VALUE_EQ, 5, 6, 5);
    check_batch(8000);
    REQUIRE(CAN_USE_64_BIT_STREAM_MEM_OPS_V1);
    check_wait<uint64_t>(9000, CU_STREAM_WAIT_VALUE_EQ, 5ull << 32, 0, 5ull << 32);
}

CASE(callbacks_run_in_the_program_in_stream_order) {
    start();
    static uint32_t *word;
    static CUstream stream;
    static int calls;
    word = pinned();
    auto slow_function = [](void *digit) {
        linger();
        *word = *word * 10 + (uintptr_t)digit;
    };
    auto callback = [](CUstream in, CUresult status, void *digit) {
        EXPECT(in == stream && status == CUDA_SUCCESS);
        *word = *word * 10 + (uintptr_t)digit;
    };
    for (CUstream each : {new_stream(), CUstream{}}) {
        stream = each, *word = 0;
        append(stream, address_of(word), 1);
        CHECK(cuLaunchHostFunc(stream, slow_function, (void *)2));
        append(stream, address_of(word), 3);
        CHECK(cuStreamAddCallback(stream, callback, (void *)4, 0));
        CHECK(cuLaunchHostFunc(stream, slow_function, (void *)5));
        CHECK(cuStreamSynchronize(stream));
        EXPECT_EQ(*word, 12345);
    }
    for (intptr_t i = 0; i < 300; i++)
        CHECK(cuLaunchHostFunc(stream, [](void *turn) { EXPECT_EQ(calls++, turn); }, (void *)i));
    CHECK(cuCtxSynchronize());
    EXPECT_EQ(calls, 300);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuStreamAddCallback(stream, callback, nullptr, 1));
}

CASE(a_callback_runs_with_no_further_call) {
    start();
    static Signal called;
    CUstream stream = new_stream();
    append(stream, new_word(0), 1);
    CHECK(cuLaunchHostFunc(stream, [](void *) { called.raise(); }, nullptr));
    called.wait();
}
