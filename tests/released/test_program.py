"""A program written against a released version keeps working. The program is in `program/`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import dynquant_hf_native

import dynquant_hf

PLUG_INS = "[dynquant_hf.backends]\ncomplete = released_backend:Complete\nminimal = released_backend:Minimal\n"


def test_the_program_runs(tmp_path):
    program = Path(__file__).with_name("program")
    # The plug-ins are installed in the form that pip leaves, for the program's processes alone.
    (record := tmp_path / "site/released_backend-1.0.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: released-backend\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(PLUG_INS)
    shutil.copy(program / "released_backend.py", record.parent)
    (native := tmp_path / "native").mkdir()
    shutil.copy(next(file for folder in dynquant_hf_native.__path__ for file in Path(folder).glob("_cpu.*")), native)
    path = [Path(dynquant_hf.__file__).parents[1], record.parent, *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "DYNQUANT_NATIVE_PATH": str(native),
        "DYNQUANT_CPU_ISA": "portable",
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    done = subprocess.run(
        [sys.executable, program], cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.endswith("Every step passed.\n")
