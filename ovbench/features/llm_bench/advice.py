"""Say advice, which names the options of `ovbench run`, with the flags of llm_bench.

`flags` is the parsed command line of `ovbench llm-bench`.
"""

import re
from argparse import Namespace

from ovbench.cli.advice import OPTION, for_options
from ovbench.features.llm_bench.translate import FLAG_BY_PLAN_FIELD
from ovbench.schema.finding import Finding
from ovbench.schema.options import option_name

_FLAG_BY_OPTION = {option_name(field): flag for field, flag in FLAG_BY_PLAN_FIELD.items()}
# These need more than another name. --raw is the opposite of its flag, and the default here.
_REPLACEMENT_BY_PATTERN = {
    r"Leave out --raw\b": "Add --apply_chat_template",
    r"use --raw\b": "leave out --apply_chat_template",
    r"--raw\b": "leaving out --apply_chat_template",
    r"--mode eos\b": "--end_token_stopping",
    r"--set (\w+)=(\w+)": r"""--load_config '{"\1": "\2"}'""",
}


def advice_in_flags(advice: str, flags: Namespace) -> str:
    """Put its flag in place of each option that has one."""
    own_flags = [f"--{name}" for name in vars(flags)]
    return for_options(advice, own_flags, _with_flags)


def finding_in_flags(finding: Finding, flags: Namespace) -> Finding:
    # A message may quote a prompt or an answer, so only these words of ours are replaced in it.
    message = re.sub(r"^--raw sends", "Without --apply_chat_template, ovbench sends", finding.message)
    return finding.model_copy(update={"message": message, "remedy": advice_in_flags(finding.remedy, flags)})


def _with_flags(text: str) -> str:
    for pattern, replacement in _REPLACEMENT_BY_PATTERN.items():
        text = re.sub(pattern, replacement, text)
    return re.sub(OPTION, lambda option: _FLAG_BY_OPTION.get(option[0], option[0]), text)
