"""Find out whether a graph keeps its tokens' positions under PagedAttention.

That backend runs a step's tokens as a batch of sequences of length one, and gives their positions in
`position_ids`. A graph that counts positions from the length of its input then puts a whole prompt at one
position, without any error. OpenVINO rewires some such graphs, so it is asked, in a process of its own.
"""

import functools
import sys
import tempfile
from pathlib import Path

from ovbench.host.children import exit_with_parent, run_child
from ovbench.models.ir import Ir

_POSITIONS = "position_ids"


def loses_positions(xml: Path, model: Ir) -> bool:
    """Tell whether PagedAttention would lose the positions in the graph `model`, which was read from `xml`.

    OpenVINO is asked only about a graph that has rotary embeddings and does not read `position_ids` as it is.
    """
    if "Cos" not in model.layer_types or _POSITIONS in model.used_inputs:
        return False
    return _ask_openvino(xml, xml.stat().st_mtime_ns)


@functools.cache
def _ask_openvino(xml: Path, _modified_ns: int) -> bool:
    """Run this module as a child process, whose exit status is the answer. The time is for the cache's key.

    If the child fails, the positions count as lost, since the other backend, SDPA, is right either way.
    """
    with tempfile.TemporaryFile() as log:
        return run_child(__name__, [str(xml)], log) != 0


def _is_silently_wrong(xml: str) -> bool:
    """Convert a graph for PagedAttention, and tell whether nothing in it then reads `position_ids`."""
    import openvino
    from openvino._offline_transformations import paged_attention_transformation

    try:
        model = openvino.Core().read_model(xml)
        paged_attention_transformation(model)
    except RuntimeError:
        # Loading it will fail in the same way, and say why.
        return False
    return not model.input(_POSITIONS).get_target_inputs()


if __name__ == "__main__":
    exit_with_parent()
    sys.exit(int(_is_silently_wrong(sys.argv[1])))
