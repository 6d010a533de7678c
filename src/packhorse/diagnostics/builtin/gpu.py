from packhorse.diagnostics import results
from packhorse.diagnostics.model import DiagnosticFindings, NodeFinding, Verdict
from packhorse.diagnostics.probing import Evidence, Probe, built_in, concluded, number
from packhorse.model.text import plural


def _judge(evidence: Evidence) -> DiagnosticFindings:
    findings = dict(evidence.findings)
    for name, finding in evidence.findings.items():
        if "GPUs" not in finding.facts:
            continue
        offered = evidence.nodes[name].gpus if name in evidence.nodes else []
        # One device may be offered as several slices.
        whole = [gpu for gpu in offered if not gpu.id.startswith("MIG-")]
        found, wanted = int(finding.facts["GPUs"]), max(len(whole), 1 if offered else 0, int(evidence.values["count"]))
        if found < wanted:
            cause = finding.message if finding.result is Verdict.SUCCESS else ""
            message = f"It should have {plural(wanted, 'working GPU')}, and has {found}. {cause}"
            findings[name] = results.marked(finding, Verdict.FAILURE, message)
        elif found and not offered:
            findings[name] = results.marked(finding, Verdict.WARNING, "It offers none of its GPUs to jobs.")
        elif not found and finding.result is Verdict.SUCCESS:
            findings[name] = NodeFinding(Verdict.COMPLETE, "It has no GPU, and offers none.", finding.facts)
    drivers = {name: {"its driver": each.facts["Driver"]} for name, each in findings.items() if "Driver" in each.facts}
    return results.consistency(findings, drivers)


@built_in(
    10, "System", "GPU Configuration", number("count", "The fewest GPUs that each node must have.", 0), judge=_judge
)
def gpu(probe: Probe) -> NodeFinding:
    """Each node has the NVIDIA GPUs that it offers, they all answer, and the drivers are of one version."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return concluded([], f"NVIDIA's driver does not answer: {error}.", facts={"GPUs": "0"})
    problems, models, facts = [], [], {}
    try:
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                device = pynvml.nvmlDeviceGetHandleByIndex(index)
                megabytes = pynvml.nvmlDeviceGetMemoryInfo(device).total // 2**20
                models.append(f"{pynvml.nvmlDeviceGetName(device)} ({megabytes:,} MB)")
            except pynvml.NVMLError as error:
                problems.append(f"GPU {index} does not answer: {error}.")
        facts["Driver"] = pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError as error:
        problems.append(f"NVIDIA's driver fails: {error}.")
    finally:
        pynvml.nvmlShutdown()
    return concluded(problems, facts={"GPUs": str(len(models)), "Models": ", ".join(dict.fromkeys(models)), **facts})
