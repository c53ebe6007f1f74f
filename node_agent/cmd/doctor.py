"""`doctor`."""

import argparse

from node_agent.agent import doctor as operation
from node_agent.cmd import output, settings
from node_agent.model.finding import Severity
from node_agent.policy.doctor import audit


def doctor(arguments: argparse.Namespace) -> int:
    findings = operation.doctor(settings.load(arguments))
    if output.for_people(arguments):
        for each in findings:
            print(f"{each.severity.upper()} {each.code.name} {each.device or ''}".rstrip())
            print(
                output.indented(each.message),
                output.indented(f"Remedy: {each.remedy}"),
                "",
                sep="\n",
            )
        print(audit.tally(findings))
    else:
        output.print_document(arguments, {"findings": [audit.describe(each) for each in findings]})
    return int(any(each.severity is Severity.ERROR for each in findings))
