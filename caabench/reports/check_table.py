"""Formats the results of `caabench check` as a table and as JUnit XML."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from caabench.analysis.regression import DEFAULT_TOLERANCE, CheckResult, RegressionRule
from caabench.reports.table import Table, escape_control_characters


def build_check_table(model: str, checks: list[CheckResult], rule: RegressionRule) -> Table:
    """Return a table with a row for each check, and notes on the regression rule and statistical power."""
    failure_count = sum(not check.passed for check in checks)
    summary = f"{failure_count} of {len(checks)} checks failed" if failure_count else "every check passed"
    summary = summary if checks else "no check was requested"
    rows = [
        [
            c.suite,
            _get_check_name(c),
            *_format_values(c),
            _describe_paired_test(c),
            "pass" if c.passed else "FAIL",
        ]
        for c in checks
    ]
    has_areas = any(check.is_area for check in checks)
    notes = [_describe_rule(rule, has_areas)] if any(check.kind == "regression" for check in checks) else []
    notes += [_describe_area_rule(c, rule) for c in checks if c.is_area and c.kind == "regression"]
    notes += [f"{c.suite}: {_describe_required_images(c)}" for c in checks if c.required_images]
    if insensitive_suites := ", ".join(check.suite for check in checks if not check.can_fail):
        notes.append(
            f"Under {insensitive_suites}, even a fall to 0% would pass. "
            "Use more images, a lower --max-drop, or --min."
        )
    return Table(
        [f"{model}: {summary}"], ["suite", "check", "accuracy", "against", "images", "verdict"], rows, notes
    )


def format_junit_xml(model: str, checks: list[CheckResult], error: str | None = None) -> str:
    """Return a JUnit test case for each check, and an erroring one if `error` prevented the comparison."""
    failure_count, error_count = sum(not check.passed for check in checks), int(error is not None)
    root = Element("testsuites")
    counts = {
        "tests": str(len(checks) + error_count),
        "failures": str(failure_count),
        "errors": str(error_count),
    }
    suite = SubElement(root, "testsuite", counts, name=escape_control_characters(f"caabench {model}"))
    for check in checks:
        case = SubElement(
            suite,
            "testcase",
            classname=escape_control_characters(model),
            name=f"{check.suite} {_get_check_name(check)}",
        )
        if not check.passed:
            message = f"{' against '.join(_format_values(check))}. {_describe_paired_test(check)}"
            if check.required_images:
                message += f"; {_describe_required_images(check)}"
            SubElement(case, "failure", message=message.strip())
    if error is not None:
        case = SubElement(suite, "testcase", classname=escape_control_characters(model), name="comparable")
        SubElement(case, "error", message=escape_control_characters(error))
    indent(root)
    return tostring(root, "unicode", xml_declaration=True) + "\n"


def _get_check_name(check: CheckResult) -> str:
    return f"area {check.kind}" if check.is_area else check.kind


def _format_values(check: CheckResult) -> list[str]:
    return [f"{value:.{2 if check.is_area else 1}%}" for value in (check.accuracy, check.reference)]


def _describe_area_rule(check: CheckResult, rule: RegressionRule) -> str:
    percent = 100 * check.reference
    return (
        f"{check.suite}: the area regresses if it drops by more than {rule.get_max_drop(percent, True):.3g} "
        f"points, or by more than {rule.get_tolerance(percent, True):.3g} with p at most {rule.alpha:g} "
        "(one-sided paired t-test on the minimal scales, Holm-adjusted)."
    )


def _describe_rule(rule: RegressionRule, has_areas: bool) -> str:
    tolerance = (
        f"{DEFAULT_TOLERANCE:g} point (or half the baseline's accuracy, if that is less)"
        if rule.tolerance is None
        else f"{rule.tolerance:g} points"
    )
    return (
        f"A regression is a drop in {'clean accuracy' if has_areas else 'the worst case'} "
        f"of more than {rule.get_max_drop():g} points, or of more "
        f"than {tolerance} with p at most {rule.alpha:g} (exact one-sided McNemar test, Holm-adjusted)."
    )


def _describe_required_images(check: CheckResult) -> str:
    return (
        f"the drop of {100 * (check.reference - check.accuracy):.3g} points is not significant; "
        f"about {check.required_images:,} images would settle it."
    )


def _describe_paired_test(check: CheckResult) -> str:
    return (
        "" if check.p_value is None else f"{check.lost} lost, {check.gained} gained, p = {check.p_value:.2g}"
    )
