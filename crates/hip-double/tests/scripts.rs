//! `scripts/on-amd` and `scripts/check-amd-code`, and the dumps that `scripts/emulate-amd-code` reads.

use std::fs;
use std::path::{Path, PathBuf};

use crate::hip::*;

fn folder(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("hip-double").join(name);
    if !is_on_amd() {
        fs::remove_dir_all(&folder).ok();
        fs::create_dir_all(&folder).unwrap();
    }
    folder
}

/// Gives whether the check passed, its table and its errors.
fn check(folder: &Path, options: &[&str]) -> (bool, String, String) {
    let output = script("check-amd-code").arg(folder).args(options).output().unwrap();
    let [table, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.success(), table, errors)
}

#[test]
fn on_amd_adds_nothing_to_the_output_and_keeps_the_status() {
    let output = script("on-amd").args(["gfx1100", "sh", "-c", "echo only; exit 7"]).output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(7), &b"only\n"[..]));
    for cards in ["", "rdna3", "gfx1100,", "gfx1100:2GB"] {
        let output = script("on-amd").args([cards, "true"]).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert_mentions(&String::from_utf8_lossy(&output.stderr), "is not a list of cards");
    }
}

#[test]
fn a_launched_kernel_is_tabled_for_its_whole_generation() {
    let folder = folder("sound");
    on_amd_with("gfx1201", &[("HIP_DOUBLE_RECORD", folder.to_str().unwrap())], || {
        let kernel =
            Kernel::new(64, "int *x", "*x = __builtin_amdgcn_sudot4(true, x[1], true, x[2], 0, false);");
        for _ in 0..2 {
            assert_eq!(Kernel { shared: 32768, ..kernel }.run(&[allocate(12)]), 0);
        }
    });
    let (passed, table, errors) = check(&folder, &["--expect", "test=v_dot4"]);
    assert!(passed, "{errors}");
    let rows: Vec<Vec<_>> = table.lines().skip(1).map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(rows.iter().map(|row| row[2]).collect::<Vec<_>>(), ["gfx1200", "gfx1201"]);
    // Four blocks of two waves fit in 128 KiB, over four SIMDs.
    assert_eq!((rows[0][3], &rows[0][6..]), ("64", &["0", "0", "32768", "2/16", "0", "1"][..]));

    let (passed, _, errors) = check(&folder, &["--expect", "test=v_wmma"]);
    assert!(!passed);
    assert_mentions(&errors, "on gfx1200 has no v_wmma");
    assert!(!check(&folder, &["--expect", "misspelt=v_dot4"]).0);
    assert!(!check(&folder, &["--only", "misspelt"]).0);
}

#[test]
fn a_chosen_launch_is_dumped_with_its_memory() {
    let folder = folder("dump");
    for (only, launches) in [("other", 0), ("other,te", 1)] {
        let settings = [("HIP_DOUBLE_DUMP", folder.to_str().unwrap()), ("HIP_DOUBLE_DUMP_ONLY", only)];
        on_amd_with("gfx1201", &settings, || {
            let (_unreached, bytes) = (upload(&[9u8]), upload(&[1u8, 2, 3]));
            let kernel = Kernel::new(1, "char *x, int term", "*x += term;");
            assert_eq!(Kernel { blocks: 2, shared: 8, ..kernel }.run(&[bytes + 1, 5]), 0);
        });
        assert_eq!(fs::read_dir(&folder).unwrap().count(), launches);
    }
    let launch = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
    let read_all = |extension: &str| -> Vec<_> {
        let paths = fs::read_dir(&launch).unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.extension().unwrap() == extension).map(|it| fs::read(it).unwrap()).collect()
    };
    assert_eq!((read_all("before"), read_all("after")), (vec![vec![1, 2, 3]], vec![vec![1, 12, 3]]));
    let description = fs::read_to_string(launch.join("launch.json")).unwrap();
    for wanted in [r#""grid": [2, 1, 1]"#, r#""shared": 8"#, "[5, 0, 0, 0]]"] {
        assert_mentions(&description, wanted);
    }
}

#[test]
fn planted_faults_fail_the_check() {
    let spill = "float held[300];
                 #pragma unroll
                 for (int i = 0; i < 300; i++) held[i] = x[threadIdx.x + 64 * i];
                 __syncthreads();
                 #pragma unroll
                 for (int i = 0; i < 300; i++) x[threadIdx.x + 65 * i] = held[i];";
    let plants = [
        ("spill", 0, spill, "spills"),
        (
            "scratch",
            0,
            "volatile float local[64]; local[threadIdx.x] = 1; *x = local[3];",
            "bytes of scratch",
        ),
        ("shared", 65537, "*x = 1;", "needs 65537 bytes of shared memory"),
        ("builtin", 0, "*x = __builtin_amdgcn_sudot4(true, x[1], true, x[2], 0, false);", "does not compile"),
    ];
    for (name, shared, body, complaint) in plants {
        let record = format!(
            r#"// {{"name": "{name}", "target": "gfx1030", "threads": 64, "shared": {shared}}}
               extern "C" __global__ void __launch_bounds__(64) {name}(float *x) {{ {body} }}"#
        );
        let folder = folder(name);
        fs::write(folder.join("planted.hip"), record).unwrap();
        let (passed, _, errors) = check(&folder, &[]);
        assert!(!passed, "{name}");
        assert_mentions(&errors, complaint);
    }
}
