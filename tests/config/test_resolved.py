import pytest
from pydantic import ValidationError

from hybrid_grpo.config.commands import EvalSettings, RolloutSettings
from hybrid_grpo.config.flags import flags_of
from hybrid_grpo.config.resolved import ResolvedEvalSettings, ResolvedRolloutSettings, ResolvedSettings
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.errors import collect_notices, notify

ASKED = Settings.from_flat({"model": "m", "reward_funcs": ["format"], "seed": 1})


@pytest.mark.parametrize(
    ("typed", "resolved"),
    [(Settings, ResolvedSettings), (EvalSettings, ResolvedEvalSettings), (RolloutSettings, ResolvedRolloutSettings)],
)
def test_resolved_settings_have_the_same_flags_in_the_same_order(typed, resolved):
    assert [flag.name for flag in flags_of(resolved)] == [flag.name for flag in flags_of(typed)]


def test_settings_with_an_unchosen_size_are_not_resolved():
    with pytest.raises(ValidationError, match="micro_batch_tokens"):
        ResolvedSettings.of(ASKED)


def test_a_change_is_validated_and_leaves_the_other_flags_unset():
    assert ASKED.changed(max_steps=3).batch.model_fields_set == {"seed", "max_steps"}
    with pytest.raises(ValidationError, match="max_steps"):
        ASKED.changed(max_steps=0)
    with pytest.raises(KeyError, match="max_step"):
        ASKED.changed(max_step=3)


def test_a_notice_goes_once_to_the_innermost_collector_or_else_to_stderr(capsys):
    with collect_notices() as outer:
        with collect_notices() as inner:
            notify("a")
            notify("a")
        notify("b")
    notify("c")
    assert (inner, outer, capsys.readouterr().err) == (["a"], ["b"], "notice   c\n")
