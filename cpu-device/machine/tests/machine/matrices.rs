//! `wmma` in every shape, type and layout, against the definition of a matrix product.

use margay_ptx_machine::Standalone;

use crate::run;

const STRIDE: usize = 48;

fn encode(ty: &str, value: i8) -> Vec<u8> {
    let single = f32::from(value).to_bits();
    let half = if value == 0 {
        0
    } else {
        single >> 16 & 0x8000 | ((single << 1 >> 14) - (112 << 10))
    };
    match ty {
        "s8" => value.to_le_bytes().into(),
        "s32" => i32::from(value).to_le_bytes().into(),
        "f16" => half.to_le_bytes()[..2].into(),
        "bf16" => single.to_le_bytes()[2..].into(),
        "f64" => f64::from(value).to_le_bytes().into(),
        _ => single.to_le_bytes().into(),
    }
}

/// The bytes of a matrix whose lines are `STRIDE` elements apart, with zeros between them.
fn lay_out(
    ty: &str,
    layout: &str,
    [rows, columns]: [usize; 2],
    value: impl Fn(usize, usize) -> i8,
) -> Vec<u8> {
    let element = |position: usize| {
        let (line, within) = (position / STRIDE, position % STRIDE);
        let (row, column) = if layout == "row" {
            (line, within)
        } else {
            (within, line)
        };
        encode(
            ty,
            if row < rows && column < columns {
                value(row, column)
            } else {
                0
            },
        )
    };
    (0..32 * STRIDE).flat_map(element).collect()
}

/// The declaration of a fragment's registers, and their list.
fn fragment(name: &str, ty: &str, elements: usize) -> (String, String) {
    let (register, size) = if ty == "f64" { ("f64", 8) } else { ("b32", 4) };
    let count = if ty == "f16" && name != "z" {
        8
    } else {
        elements * encode(ty, 0).len() / 32 / size
    };
    let list: Vec<_> = (0..count).map(|n| format!("%{name}{n}")).collect();
    (
        format!(".reg .{register} %{name}<{count}>;"),
        format!("{{{}}}", list.join(", ")),
    )
}

fn check([m, n, k]: [usize; 3], (factor, sum): (&str, &str), [left, right]: [&str; 2]) {
    let small = |seed: usize| [-2, 0, 1, -1, 2, 1, 0][seed % 7];
    let (a, b, c) = (
        |i, j| small(3 * i + j * j),
        |i, j| small(i * i + 5 * j + 1),
        |i, j| small(i + 2 * j),
    );
    let product = |i, j| (0..k).map(|l| a(i, l) * b(l, j)).sum::<i8>() + c(i, j);
    let mut factors = lay_out(factor, left, [m, k], a);
    let second = factors.len();
    factors.extend(lay_out(factor, right, [k, n], b));
    let (shape, types) = match factor {
        "f16" => (format!("m{m}n{n}k{k}"), format!("{sum}.{sum}")),
        _ => (
            format!("m{m}n{n}k{k}"),
            format!("{sum}.{factor}.{factor}.{sum}"),
        ),
    };
    let ((xs, x), (ys, y), (zs, z)) = (
        fragment("x", factor, m * k),
        fragment("y", factor, k * n),
        fragment("z", sum, m * n),
    );
    // Only the second warp works.
    let body = format!(
        "{xs} {ys} {zs} setp.lt.u32 %p0, %t, 32; @%p0 ret;
         wmma.load.a.sync.aligned.{left}.{shape}.{factor} {x}, [%a], {STRIDE};
         wmma.load.b.sync.aligned.{right}.{shape}.global.{factor} {y}, [%a+{second}], {STRIDE};
         wmma.load.c.sync.aligned.{left}.{shape}.{sum} {z}, [%b], {STRIDE};
         wmma.mma.sync.aligned.{left}.{right}.{shape}.{types} {z}, {x}, {y}, {z};
         wmma.store.d.sync.aligned.{left}.{shape}.{sum} [%b], {z}, {STRIDE};"
    );
    let (device, expected) = (Standalone::default(), lay_out(sum, left, [m, n], product));
    let out = device.upload(&lay_out(sum, left, [m, n], c));
    run(&device, &body, 64, [device.upload(&factors), out]).unwrap();
    assert!(device.read::<u8>(out, expected.len()) == expected, "{body}");
}

#[test]
fn every_form_gives_the_product() {
    for layouts in [
        ["row", "row"],
        ["row", "col"],
        ["col", "row"],
        ["col", "col"],
    ] {
        for shape in [[16, 16, 16], [32, 8, 16], [8, 32, 16]] {
            for types in [
                ("f16", "f32"),
                ("f16", "f16"),
                ("bf16", "f32"),
                ("s8", "s32"),
            ] {
                check(shape, types, layouts);
            }
        }
        check([16, 16, 8], ("tf32", "f32"), layouts);
        check([8, 8, 4], ("f64", "f64"), layouts);
    }
}
