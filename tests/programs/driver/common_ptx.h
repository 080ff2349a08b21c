// The kernels that most programs need. They are written in PTX to keep the programs quick to build.
#pragma once

// affine(to, from, count, factor, addend): to[i] = from[i] * factor + addend, on 32-bit words.
//     Such steps do not commute, so a result shows the order in which they ran.
// wait_for(flag): spins until the word is not zero.
// nothing(), halt(): return, and trap.
static const char common_ptx[] = R"(
.version 7.0
.target sm_70
.address_size 64

.visible .entry affine(.param .u64 to, .param .u64 from, .param .u32 count,
                       .param .u32 factor, .param .u32 addend)
{
    .reg .pred %p<2>;
    .reg .b32 %r<9>;
    .reg .b64 %rd<4>;
    ld.param.u64 %rd1, [to];
    ld.param.u64 %rd2, [from];
    ld.param.u32 %r1, [count];
    ld.param.u32 %r2, [factor];
    ld.param.u32 %r3, [addend];
    mov.u32 %r4, %ctaid.x;
    mov.u32 %r5, %ntid.x;
    mov.u32 %r6, %tid.x;
    mad.lo.u32 %r7, %r4, %r5, %r6;
    setp.ge.u32 %p1, %r7, %r1;
    @%p1 bra done;
    mul.wide.u32 %rd3, %r7, 4;
    add.u64 %rd1, %rd1, %rd3;
    add.u64 %rd2, %rd2, %rd3;
    ld.global.u32 %r8, [%rd2];
    mad.lo.u32 %r8, %r8, %r2, %r3;
    st.global.u32 [%rd1], %r8;
done:
    ret;
}

.visible .entry wait_for(.param .u64 flag)
{
    .reg .pred %p<2>;
    .reg .b32 %r<2>;
    .reg .b64 %rd<2>;
    ld.param.u64 %rd1, [flag];
again:
    ld.volatile.global.u32 %r1, [%rd1];
    setp.eq.u32 %p1, %r1, 0;
    @%p1 bra again;
    ret;
}

.visible .entry nothing()
{
    ret;
}

.visible .entry halt()
{
    trap;
}
)";
