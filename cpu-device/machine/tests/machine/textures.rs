//! Textures and surfaces, against the programming guide's definitions.

use bytemuck::Pod;
use margay_ptx_machine::texture::{AddressMode, Filter, Format, Image, Sampler, Texture};
use margay_ptx_machine::{LaunchError, Standalone};

use crate::run;

fn image<T: Pod>(
    device: &Standalone,
    format: Format,
    [width, height, depth]: [u32; 3],
    data: &[T],
) -> Image {
    let channels = u32::try_from(data.len()).unwrap() / (width * height * depth);
    let row_pitch = u64::from(width * channels * format.bytes());
    let (address, slice_pitch) = (device.upload(data), row_pitch * u64::from(height));
    Image {
        address,
        format,
        channels,
        width,
        height,
        depth,
        row_pitch,
        slice_pitch,
    }
}

/// A texture of floats that count up from 0 in each level.
fn ramp(device: &Standalone, extents: &[[u32; 3]], sampler: Sampler) -> u64 {
    let level = |&extent: &[u32; 3]| {
        let values: Vec<_> = (0..extent.iter().product::<u32>())
            .map(|n| n as f32)
            .collect();
        image(device, Format::F32, extent, &values)
    };
    device.add_texture(Texture {
        levels: extents.iter().map(level).collect(),
        sampler,
    })
}

fn try_fetch<T: Pod>(
    device: &Standalone,
    handle: u64,
    opcode: &str,
    operands: &str,
) -> Result<Vec<T>, LaunchError> {
    let (out, texel) = (device.upload(&[0u32; 4]), "{%r0, %r1, %r2, %r3}");
    let body = format!("{opcode} {texel}, [%b, {operands}; st.v4.u32 [%a], {texel};");
    run(device, &body, 1, [out, handle]).map(|()| device.read(out, 4))
}

fn fetch(device: &Standalone, handle: u64, geometry: &str, operands: &str) -> f32 {
    try_fetch(
        device,
        handle,
        &format!("tex.{geometry}.v4.f32.f32"),
        operands,
    )
    .unwrap()[0]
}

#[test]
fn address_modes_decide_what_lies_outside() {
    let device = Standalone::default();
    let cases = [
        (AddressMode::Wrap, [3.0, 2.0, 1.0]),
        (AddressMode::Mirror, [0.0, 2.0, 2.0]),
        (AddressMode::Clamp, [0.0, 2.0, 3.0]),
        (AddressMode::Border, [9.0, 2.0, 9.0]),
    ];
    for (mode, expected) in cases {
        let sampler = Sampler {
            address_modes: [mode; 3],
            normalized_coordinates: true,
            border: [9.0; 4],
            ..Sampler::default()
        };
        let handle = ramp(&device, &[[4, 1, 1]], sampler);
        assert_eq!(
            ["-0.1", "0.6", "1.3"].map(|x| fetch(&device, handle, "1d", &format!("{{{x}}}]"))),
            expected
        );
        for wild in ["0f7fc00000", "0f7f800000", "0fff800000", "1e30"] {
            assert!((0.0..=9.0).contains(&fetch(&device, handle, "1d", &format!("{{{wild}}}]"))));
        }
    }
}

#[test]
fn linear_filtering_interpolates_with_eight_bit_weights() {
    let device = Standalone::default();
    let handle = ramp(
        &device,
        &[[4, 2, 2]],
        Sampler {
            filter: Filter::Linear,
            ..Sampler::default()
        },
    );
    assert_eq!(fetch(&device, handle, "2d", "{1.75, 1.0}]"), 1.25 + 2.0);
    assert_eq!(fetch(&device, handle, "3d", "{0.5, 0.5, 1.25, 0.0}]"), 6.0);
    assert_eq!(fetch(&device, handle, "2d", "{0.501, 0.0}]"), 0.0);
    assert_eq!(fetch(&device, handle, "a2d", "{7, 3.5, 0.5, 0.0}]"), 11.0);
    assert_eq!(
        try_fetch::<f32>(&device, handle, "tld4.r.2d.v4.f32.f32", "{2.0, 1.0}]").unwrap(),
        [5.0, 6.0, 2.0, 1.0]
    );
}

#[test]
fn a_direction_selects_a_face_of_a_cube() {
    let device = Standalone::default();
    let handle = ramp(&device, &[[2, 2, 6]], Sampler::default());
    let directions = [
        "2.0, 1.0, 1.0",
        "-2.0, 1.0, 1.0",
        "1.0, 2.0, 1.0",
        "1.0, -2.0, 1.0",
        "1.0, 1.0, 2.0",
        "1.0, 1.0, -2.0",
    ];
    let texels = directions
        .map(|direction| fetch(&device, handle, "cube", &format!("{{{direction}, 0.0}}]")));
    assert_eq!(texels, [0.0, 5.0, 11.0, 13.0, 17.0, 20.0]);
}

#[test]
fn levels_are_chosen_and_blended() {
    let device = Standalone::default();
    let sampler = Sampler {
        normalized_coordinates: true,
        mip_filter: Filter::Linear,
        max_mip_level: 9.0,
        ..Sampler::default()
    };
    let handle = ramp(&device, &[[8, 1, 1], [4, 1, 1], [2, 1, 1]], sampler);
    assert_eq!(
        ["0.0", "0.5", "5.0"].map(|level| fetch(
            &device,
            handle,
            "level.1d",
            &format!("{{0.99}}], {level}")
        )),
        [7.0, 5.0, 1.0]
    );
    assert_eq!(
        fetch(&device, handle, "grad.1d", "{0.99}], {0.25}, {0.0}"),
        3.0
    );
    let out = device.upload(&[0u32; 2]);
    let query = "txq.level.width.b32 %r0, [%b], 1; txq.num_mipmap_levels.b32 %r1, [%b]; st.v2.u32 [%a], {%r0, %r1};";
    run(&device, query, 1, [out, handle]).unwrap();
    assert_eq!(device.read::<u32>(out, 2), [4, 3]);
}

#[test]
fn small_integers_are_scaled_unless_read_as_integers() {
    let device = Standalone::default();
    let levels = vec![image(
        &device,
        Format::S8,
        [1, 1, 1],
        &[-128i8, -127, 0, 127],
    )];
    let [scaled, raw] = [false, true].map(|read_as_integer| {
        device.add_texture(Texture {
            levels: levels.clone(),
            sampler: Sampler {
                read_as_integer,
                ..Sampler::default()
            },
        })
    });
    assert_eq!(
        try_fetch::<f32>(&device, scaled, "tex.1d.v4.f32.s32", "{0}]").unwrap(),
        [-1.0, -1.0, 0.0, 1.0]
    );
    assert_eq!(
        try_fetch::<i32>(&device, raw, "tex.1d.v4.s32.s32", "{0}]").unwrap(),
        [-128, -127, 0, 127]
    );
    assert_eq!(
        try_fetch::<i32>(&device, raw, "tex.1d.v4.s32.s32", "{1}]").unwrap(),
        [0; 4]
    );
}

#[test]
fn surfaces_are_addressed_in_bytes_and_bounded() {
    let device = Standalone::default();
    let handle = ramp(&device, &[[4, 2, 1]], Sampler::default());
    let store =
        "sust.b.2d.b32.trap [%b, {4, 1}], {0f42280000}; sust.b.2d.b32.zero [%b, {16, 0}], {0};";
    run(&device, store, 1, [0, handle]).unwrap();
    let row = |mode, y| {
        try_fetch::<f32>(
            &device,
            handle,
            &format!("suld.b.2d.v4.b32.{mode}"),
            &format!("{{0, {y}}}]"),
        )
    };
    assert_eq!(row("clamp", 2), Ok(vec![4.0, 42.0, 6.0, 7.0]));
    assert_eq!(row("zero", 2), Ok(vec![0.0; 4]));
    assert!(row("trap", -1).is_err());
}

/// Lanes fetch from the base level together, and from a level that they name one by one.
#[test]
fn fetches_by_many_lanes_match_those_by_one() {
    use AddressMode::{Border, Clamp, Mirror, Wrap};
    use Format::{F16, F32, S8, S16, S32, U8, U16, U32};

    for seed in 0..400 {
        let (mut random, device) = (fastrand::Rng::with_seed(seed), Standalone::default());
        let (geometry, operands, extent) = [
            ("1d", "%r4", [9, 1, 1]),
            ("2d", "%r4, %r5", [9, 7, 1]),
            ("a2d", "%t, %r4, %r5, %r5", [9, 7, 5]),
            ("3d", "%r4, %r5, %r6, %r6", [9, 7, 5]),
        ][random.usize(..4)];
        let format = [U8, U16, U32, S8, S16, S32, F16, F32][random.usize(..8)];
        let channels = 1 << random.u32(..3);
        let bytes = extent.iter().product::<u32>() * channels * format.bytes();
        // With these bits clear, no float is infinite or NaN.
        let data: Vec<_> = (0..bytes).map(|_| random.u8(..) & 0xbb).collect();
        let row_pitch = u64::from(extent[0] * channels * format.bytes());
        let image = Image {
            channels,
            row_pitch,
            slice_pitch: row_pitch * u64::from(extent[1]),
            ..image(&device, format, extent, &data)
        };
        let sampler = Sampler {
            address_modes: [(); 3].map(|()| [Wrap, Clamp, Mirror, Border][random.usize(..4)]),
            filter: [Filter::Point, Filter::Linear][random.usize(..2)],
            normalized_coordinates: random.bool(),
            read_as_integer: random.bool(),
            ..Sampler::default()
        };
        let levels = vec![image];
        let handle = device.add_texture(Texture { levels, sampler });
        let grains = [(); 4].map(|()| [2.0, 512.0, 1e6][random.usize(..3)]);
        let coordinate = |n: usize| {
            let (size, grain) = (extent[n % 4 % 3] as f32, grains[n % 4]);
            let elements = ((random.f32() * (size + 1.0) - 0.5) * grain).round() / grain;
            elements
                / if sampler.normalized_coordinates {
                    size
                } else {
                    1.0
                }
        };
        let coordinates: Vec<_> = (0..400).map(coordinate).collect();
        let [together, singly] = [("", ""), (".level", ", 0.0")].map(|(modifier, level)| {
            let texel = "{%r4, %r5, %r6, %r7}";
            let body = format!(
                "mad.wide.u32 %a, %t, 16, %a; ld.v4.b32 {texel}, [%a];
                tex{modifier}.{geometry}.v4.f32.f32 {texel}, [%b, {{{operands}}}]{level};
                st.v4.b32 [%a], {texel};"
            );
            let buffer = device.upload(&coordinates);
            run(&device, &body, 100, [buffer, handle]).unwrap();
            device.read::<[u32; 4]>(buffer, 100)
        });
        assert_eq!(together, singly, "seed {seed}");
    }
}
