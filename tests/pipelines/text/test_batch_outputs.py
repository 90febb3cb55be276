"""Every sequence of a batch counts as output, so each is judged."""

from ovbench.analysis.analyse import analyse
from tests.builders import case, generation, output, stored, workload

SOUND = output(tuple(range(20, 44)))
# Where the logits are NaN, greedy decoding picks id 0.
BROKEN = output((20, 21, *[0] * 22))


def messages_by_code(*batches):
    asked = workload(mode="eos", max_new_tokens=24, batch=2)
    entries = []
    for repeat, outputs in enumerate(batches, start=1):
        generated = generation(ids=SOUND.token_ids, outputs=outputs, step_tokens=[2] * 24)
        entries.append((case(), asked, generated, {"repeat": repeat}))
    return {finding.code: finding.message for finding in analyse(stored(entries)).findings}


def test_a_broken_second_sequence_is_an_error():
    message = messages_by_code([SOUND, BROKEN])["broken-output"]
    assert "nothing but token id 0 after token 2 in sequence 2 of the batch" in message


def test_a_second_sequence_that_changes_between_trials_is_reported():
    assert "nondeterministic-output" in messages_by_code([SOUND, SOUND], [SOUND, BROKEN])
    assert "nondeterministic-output" not in messages_by_code([SOUND, SOUND], [SOUND, SOUND])
