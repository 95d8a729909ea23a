//! A fuzz target: a file of Open MPI's, MVAPICH's or UCX's settings.

use crate::config::import::knobs::KNOBS;
use crate::config::import::sources::Sources;
use crate::config::import::translate;
use crate::fuzz::Target;
use std::path::Path;
use tickwire_engine::config::check_text;
use tickwire_engine::config::text::decode;

/// Imports a file, and reads the output back.
pub const TARGET: Target = Target { name: "import", seeds: files, run: import };

/// Each knob with a value that it takes, and the other ways to write one.
fn files() -> Vec<Vec<u8>> {
    let values = [
        "1",
        "1024",
        "64K",
        "mlx5_0:1",
        "P,128:S,64K",
        "self,tcp",
        "rput",
        "USE_FIRST",
        "auto",
        "cma",
        "6",
    ];
    let line = |name| {
        let mut lines = values.iter().map(|value| Vec::from(format!("{name} = {value}\n")));
        lines.find(|line| import(line)).unwrap_or_else(|| panic!("no example suits {name}"))
    };
    let others = "export MV2_NUM_HCAS=2 MV2_USE_QOS='1'\nsetenv MV2_USE_SRQ 0\n--mca btl ^tcp\n\
                  [Adapter]\nvendor_id = 0x2c9,0x5ad\nvendor_part_id = 4119\nmtu = 4096\n";
    let script = "#!/bin/sh\n#PBS -v UCX_TLS=rc,sm\nN=${N:-2}; A=(-x UCX_IB_SL=$N)\n\
                  cat <<END\nbtl = tcp\nEND\nB=$(mpirun \"${A[@]}\" \\\n -genv MV2_USE_SRQ '0' a)\n";
    KNOBS
        .iter()
        .flat_map(|(names, _)| *names)
        .map(line)
        .chain([others.into(), script.into()])
        .collect()
}

fn import(input: &[u8]) -> bool {
    let Ok(text) = decode(input) else { return false };
    let mut sources = Sources::default();
    sources.read_text(&text, Path::new("input"));
    let (output, report) = translate(sources);
    if !report.errors.is_empty() {
        return false;
    }
    // Values may clash, but every line that is written must read back.
    if let Err(error) = check_text(&output, "output") {
        assert!(error.problems().all(|line| !line.starts_with("output:")), "{error}\n{output}");
    }
    true
}

#[test]
fn the_target_takes_its_seeds_and_survives_damaged_ones() {
    crate::fuzz::rehearse(TARGET, 200);
}
