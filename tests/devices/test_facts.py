"""Clusters and features of invented phones, each with a quirk that real kernels have."""

import pytest

import deploykit
from deploykit.devices.probing.facts import generic_target, parse_facts, split_answers
from deploykit.devices.sensing.sensors import CPUS

A53, A57, A55, A76 = (0x41, 0xD03, 0), (0x41, 0xD07, 1), (0x41, 0xD05, 1), (0x41, 0xD0B, 3)
EARLY_A55, EXYNOS_M3, UNHEARD_OF = (0x41, 0xD05, 0), (0x53, 0x002, 1), (0x41, 0xFFF, 0)
NEON, FP16, DOTPROD = "fp asimd", "fp asimd fphp asimdhp", "fp asimd fphp asimdhp asimddp"


def identity(kind, flags):
    implementer, part, variant = kind
    return (
        f"Features\t: {flags}\nCPU implementer\t: {implementer:#x}\nCPU architecture: 8\n"
        f"CPU variant\t: {variant:#x}\nCPU part\t: {part:#05x}\nCPU revision\t: 1\n"
    )


def cpuinfo(types, flags=NEON):
    return "".join(f"processor\t: {core}\n{identity(kind, flags)}" for core, kind in types)


def old_cpuinfo(cores, kind):
    """A 3.10 kernel lists the cores, and then describes only the one that reads the file."""
    return "".join(f"processor\t: {core}\n" for core in cores) + identity(kind, NEON)


def files(cores, mhz=None, domain=None, siblings=None):
    contents = {
        "cpufreq/cpuinfo_max_freq": mhz and mhz * 1000,
        "cpufreq/related_cpus": domain and " ".join(map(str, domain)),
        "topology/core_siblings_list": siblings,
    }
    present = [(name, text) for name, text in contents.items() if text]
    return "".join(f"{CPUS}/cpu{core}/{name}:{text}\n" for core in cores for name, text in present)


def phone(**answers):
    answers = {"abis": "arm64-v8a,armeabi-v7a", "present": "0-7"} | answers
    output = "".join(f"@{name}\n{text}\n" for name, text in answers.items())
    return parse_facts(split_answers(output), is_host=False)


def clusters(facts):
    return [(each.name, each.cpu, each.cores, each.max_mhz) for each in facts.clusters]


LOW, HIGH = (0, 1, 2, 3), (4, 5, 6, 7)


def test_parked_big_cores_without_a_frequency_are_still_big():
    """This is the quirk of the Nexus 5X."""
    facts = phone(
        present="0-5",
        online="0-3",
        cpuinfo=cpuinfo(enumerate([A53] * 4 + [A57] * 2)),
        files=files(LOW, 1400, LOW),
    )
    assert clusters(facts) == [
        ("little", "Cortex-A53", LOW, 1400),
        ("big", "Cortex-A57", (4, 5), None),
    ]
    assert (facts.cores, facts.parked) == (6, (4, 5))


def test_a_parked_core_belongs_to_the_frequency_domain_that_names_it():
    facts = phone(
        online="0-5",
        cpuinfo=cpuinfo(enumerate([A53] * 4 + [A57] * 2)),
        files=files(LOW, 1500, LOW) + files((4, 5), 2100, HIGH),
    )
    assert clusters(facts)[1] == ("big", "Cortex-A57", HIGH, 2100)
    assert facts.cores == 8


def test_a_cluster_that_is_wholly_out_of_sight_leaves_all_unknown():
    facts = phone(online="0-3", cpuinfo=old_cpuinfo(LOW, A53), files=files(LOW, 1500, LOW))
    assert (facts.clusters, facts.cores) == ((), 8)
    with pytest.raises(deploykit.BadInputError, match="does not show its clusters"):
        facts.pinned_cores("big", deploykit.load_target("arm64-baseline"), "phone")


def test_one_type_that_is_printed_for_all_cores_names_no_cluster():
    both = files(LOW, 1500, LOW) + files(HIGH, 2100, HIGH)
    facts = phone(cpuinfo=old_cpuinfo(range(8), A57), files=both)
    assert clusters(facts) == [("little", None, LOW, 1500), ("big", None, HIGH, 2100)]


def test_equal_cores_are_split_by_domain_or_by_package():
    types = cpuinfo(enumerate([A53] * 8))
    domains = files(LOW, 1600, LOW) + files(HIGH, 1600, HIGH)
    packages = files(LOW, 1600, range(8), "0-3") + files(HIGH, 1600, range(8), "4-7")
    for listing in (domains, packages):
        assert [each.cores for each in phone(cpuinfo=types, files=listing).clusters] == [LOW, HIGH]


def test_the_type_outranks_the_clock_and_the_numbering():
    facts = phone(
        cpuinfo=cpuinfo(enumerate([A76] * 4 + [A55] * 4)),
        files=files(LOW, 1700, LOW) + files(HIGH, 2000, HIGH),
    )
    assert [(each.name, each.cores) for each in facts.clusters] == [("little", HIGH), ("big", LOW)]


@pytest.mark.parametrize(
    ("types", "flags", "features"),
    [
        pytest.param([A55] * 4 + [A76] * 4, FP16, ("dotprod", "fp16"), id="Mate 20"),
        pytest.param([EARLY_A55] * 4 + [EXYNOS_M3] * 4, FP16, (), id="Exynos 9810"),
        pytest.param([EARLY_A55] * 4, FP16, (), id="Exynos 9810 with its big cores parked"),
        pytest.param([UNHEARD_OF] * 8, DOTPROD, ("dotprod", "fp16"), id="a later design"),
        pytest.param([A55] * 4 + [UNHEARD_OF] * 4, NEON, (), id="nothing to go by"),
    ],
)
def test_features_follow_the_cores_where_the_kernel_errs(types, flags, features):
    assert phone(cpuinfo=cpuinfo(enumerate(types), flags)).features == features


def test_an_x86_emulator_that_translates_arm_code_is_no_arm_phone():
    facts = phone(abis="x86_64,arm64-v8a", hardware="ranchu")
    assert facts.emulated
    assert "only by translation" in facts.mismatch(deploykit.load_target("arm64-baseline"))
    with pytest.raises(deploykit.BadInputError, match="arm64 system image"):
        generic_target("emulator-5554", facts)


@pytest.mark.parametrize("pin", ["all", "0-7"])
def test_a_target_with_two_equal_clusters_can_be_pinned_whole(pin):
    target = deploykit.load_target("redmi-note-4")
    assert phone().pinned_cores(pin, target, "phone") == (*LOW, *HIGH)
