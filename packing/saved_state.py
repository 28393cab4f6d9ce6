"""A loader's saved state, and whether a schedule agrees with it on the steps already taken."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from fractions import Fraction
from typing import Any

from thdpack.packing.errors import ThdpackError, check_number, printable
from thdpack.packing.schedule import Schedule

ONE_DATASET, BLEND = 1, 2  # the versions of a state
_KEEP_SETTING = "Resume with the saved value: another would repeat or skip packs."
_NAMED_DIFFERENCES = 5

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class _Span:
    """Steps from `start` on, as a state records them. Datasets are known by their fingerprints."""

    start: int
    global_batch: int
    weights: dict[str, Fraction]


def make_state(schedule: Schedule, step: int) -> dict[str, Any]:
    """The state after `step` steps: the settings, and the stages that have begun."""
    blend, settings = schedule.blend, asdict(schedule.order)
    if len(schedule.spans) == 1 and schedule.opening is not None:
        fingerprint = blend.datasets[schedule.opening].manifest.fingerprint
        settings["global_batch"] = schedule.global_batches[0]
        return {"version": ONE_DATASET, "fingerprint": fingerprint, **settings, "step": step}
    spans, names = _spans(schedule, step), _names(schedule)
    stages = [
        vars(span) | {"weights": {key: str(weight) for key, weight in span.weights.items()}}
        for span in spans
    ]
    names = {key: names[key] for span in spans for key in span.weights}
    return {"version": BLEND, **settings, "step": step, "stages": stages, "names": names}


def check_state(schedule: Schedule, state: Mapping[str, Any]) -> None:
    """Refuse a state unless this schedule would have given the same packs in its steps.

    `StepDataset`'s state of one dataset has no step, so only its first step can be compared.
    """
    if (version := _get(state, "version")) not in (ONE_DATASET, BLEND):
        raise ThdpackError(
            f"The saved state's version is {version!r}, and this release reads up to {BLEND}. "
            "Upgrade thdpack."
        )
    blend, own = schedule.blend, make_state(schedule, 0)
    compared = ["seed", "shuffle", "balance_window"]
    if version == ONE_DATASET and blend.is_dataset:
        compared = ["fingerprint", "global_batch", *compared]
    for name in compared:
        if _get(state, name) != own[name]:
            other_data = (
                "It was saved on other data: resume on that, or start afresh. To go on with new "
                "data, give a blend whose first stage is the old data."
            )
            raise ThdpackError(
                f"The saved state's {name} is {state[name]!r}, and this loader's ({blend.name}) "
                f"is {own[name]!r}. {other_data if name == 'fingerprint' else _KEEP_SETTING}"
            )
    step = check_number("The saved state's step", state.get("step", 0), 0)
    _compare(schedule, *_read_spans(state), step)
    if schedule.steps is not None and schedule.steps < step:
        raise ThdpackError(
            f"The saved state is at step {step}, and {blend.name} ends after {schedule.steps}. "
            f"Give its last stage `steps: {step - schedule.starts[-1]}` or more."
        )
    if "step" not in state and len(schedule.spans) > 1:
        _log.warning(
            "The saved state does not say how many steps were taken. They must all lie in the "
            "first %d of %s, or packs will be repeated and skipped.",
            schedule.spans[1].start,
            blend.name,
        )


def _get(state: Mapping[str, Any], name: str) -> Any:
    if name not in state:
        raise ThdpackError(f"The saved state has no {name!r}. Pass what state_dict() gave.")
    return state[name]


def _names(schedule: Schedule) -> dict[str, str]:
    """Each dataset's name, by its fingerprint."""
    fingerprints = (dataset.manifest.fingerprint for dataset in schedule.blend.datasets)
    return dict(zip(fingerprints, schedule.blend.names, strict=True))


def _spans(schedule: Schedule, steps: int) -> list[_Span]:
    """The first span, and the others that begin in so many steps."""
    fingerprints = list(_names(schedule))
    return [
        _Span(
            start=span.start,
            global_batch=span.global_batch,
            weights={fingerprints[number]: weight for number, weight in span.weights.items()},
        )
        for span in schedule.spans
        if span.start < max(steps, 1)
    ]


def _read_spans(state: Mapping[str, Any]) -> tuple[list[_Span], dict[str, str]]:
    if state["version"] == ONE_DATASET:
        weights = {str(_get(state, "fingerprint")): Fraction(1)}
        return [_Span(start=0, global_batch=_get(state, "global_batch"), weights=weights)], {}
    try:
        spans = [
            _Span(
                start=int(stage["start"]),
                global_batch=stage["global_batch"],
                weights={str(key): Fraction(weight) for key, weight in stage["weights"].items()},
            )
            for stage in state["stages"]
        ]
        if spans[0].start == 0:
            return spans, dict(state["names"])
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        pass
    raise ThdpackError(
        f"The saved state's version is {BLEND}, but its stages are missing or damaged. "
        "Pass what state_dict() gave."
    )


def _compare(schedule: Schedule, saved: list[_Span], names: dict[str, str], steps: int) -> None:
    """Refuse the first of the steps taken that the two would form in different ways."""
    own = _spans(schedule, steps)
    for step in sorted({span.start for span in (*saved, *own)}):
        then, now = ([s for s in spans if s.start <= step][-1] for spans in (saved, own))
        if not (differences := _differences(then, now, names, _names(schedule))):
            continue
        stage = schedule.stage(step)
        if step and now.start == step != then.start:
            stop = min([span.start for span in saved if span.start > step], default=steps)
            remedy = f"Give stage {stage} `steps: {stop - schedule.starts[stage - 1]}`"
            remedy += " or more." if stop == steps else "."
        elif step > schedule.starts[stage]:
            remedy = (
                f"Give stage {stage + 1} `steps: {step - schedule.starts[stage]}`, and go on with "
                "the stages that the run had."
            )
        else:
            remedy = (
                f"Keep the stages of the first {steps} steps as they were, and make the change in "
                "a stage after them."
            )
        raise ThdpackError(
            f"The saved state has taken {steps} steps, and {schedule.blend.name} differs from it "
            f"after {step} of them, in stage {stage + 1}: {printable(differences)}. {remedy}"
        )


def _differences(then: _Span, now: _Span, old: dict[str, str], new: dict[str, str]) -> str:
    """What differs between a saved span and the schedule's, given the names in each."""
    found = []
    if then.global_batch != now.global_batch:
        found.append(f"global_batch was {then.global_batch!r} and is {now.global_batch}")
    added = {new[key]: key for key in now.weights if key not in then.weights}
    for key in (key for key in then.weights if key not in now.weights):
        name = new.get(key) or old.get(key) or f"the dataset with the fingerprint {key}"
        if key not in new and (other := added.pop(name, None)):
            found.append(f"{name} holds other data (fingerprint {other}, and it was {key})")
        else:
            found.append(f"{name} is missing")
    found += [f"{name} is new" for name in added]
    for key in now.weights if then.weights.keys() == now.weights.keys() else ():
        if (before := then.weights[key]) != (after := now.weights[key]):
            shares = [f"{float(100 * share):g}%" for share in (before, after)]
            shares = shares if shares[0] != shares[1] else [str(before), str(after)]
            found.append(f"the share of {new[key]} was {shares[0]} and is {shares[1]}")
    more = len(found) - _NAMED_DIFFERENCES
    return "; ".join(found[:_NAMED_DIFFERENCES]) + (f"; and {more} more" if more > 0 else "")
