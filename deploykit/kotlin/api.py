"""`deploykit handoff`: writes a Kotlin class, its instrumented test and their assets."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from deploykit.backends.xnnpack.lowering.weight_names import with_own_names
from deploykit.backends.xnnpack.program import takes_and_returns_row_major
from deploykit.formats.artifact import Artifact, load_artifact
from deploykit.formats.manifest import Manifest
from deploykit.formats.results import RunLike
from deploykit.kotlin import names
from deploykit.kotlin.app_sources import AppSources
from deploykit.kotlin.functions import functions_of
from deploykit.kotlin.library import TEST_LIBRARIES, library_for
from deploykit.kotlin.samples import sample_calls
from deploykit.kotlin.threads import app_threads, spread_threads
from deploykit.support.detections import SHARE_OF_ONE_CALL
from deploykit.support.errors import BadInputError
from deploykit.support.files import without_folders
from deploykit.support.generated import write_generated


@dataclass(frozen=True)
class Handoff:
    folder: Path
    class_file: Path
    test_file: Path
    files: tuple[Path, ...]  # Those two, and the assets.
    gradle: tuple[str, ...]  # The lines for the `dependencies` block of the app's module.
    threads: int  # It is -1 in an app whose LlmModule chooses the count.
    notes: tuple[str, ...]


def handoff(
    artifact: Artifact | Path | str,
    output: Path | str,
    *,
    package: str,
    class_name: str | None = None,
    run: RunLike | None = None,
) -> Handoff:
    """Writes into `output` as into the `src` folder of an app. `run` gives the thread count."""
    opened = artifact if isinstance(artifact, Artifact) else load_artifact(artifact)
    manifest, folder = opened.manifest, Path(output)
    _require_verified(opened)
    _require_java_api(opened)
    names.require_package(package)
    name, functions = names.class_name(class_name, manifest.name), functions_of(manifest)
    sources = f"java/{package.replace('.', '/')}/{name}"
    class_file, test_file = f"main/{sources}.kt", f"androidTest/{sources}Test.kt"
    app = AppSources.around(folder, folder / class_file)
    threads, library = app_threads(opened, run, app), library_for(manifest)
    calls, assets = sample_calls(opened, functions), f"deploykit/{package}.{name}"
    program = with_own_names(opened.program.read_bytes())  # Earlier releases did not do this.
    # Manifests of release 0.1 do not say whether there is state, but their programs do.
    stateful = manifest.stateful or any(
        opened.backend.read_method(opened.program, each.method.name).has_state for each in functions
    )
    caveats = _caveats(manifest)
    values = {
        "package": package, "name": name, "manifest": manifest, "functions": functions,
        "threads": threads, "calls": calls, "assets": assets, "library": library,
        "test_libraries": TEST_LIBRARIES, "stateful": stateful, "caveats": caveats,
        "digest": hashlib.sha256(program).hexdigest(), "share_of_one_call": SHARE_OF_ONE_CALL,
    }  # fmt: skip
    contents = {
        class_file: _render("class.kt.jinja", values),
        test_file: _render("test.kt.jinja", values),
        f"main/assets/{assets}/model.pte": program,
    }
    for call in calls:
        contents |= {f"androidTest/assets/{assets}/{file}": data for file, data in call.files()}
    write_generated(folder, f"{package}.{name}", contents)
    notes = [*library.notes, *spread_threads(threads, app, name)]
    if any(call.token for call in manifest.workload.calls) if manifest.workload else False:
        notes.append("The class makes single calls. To generate text, see docs/android.md.")
    return Handoff(
        folder,
        folder / class_file,
        folder / test_file,
        files=tuple(folder / path for path in contents),
        gradle=(*library.gradle, *TEST_LIBRARIES),
        threads=threads.count,
        notes=(*notes, *caveats),
    )


def _caveats(manifest: Manifest) -> list[str]:
    texts = [f"Its accuracy was not judged: {each}." for each in manifest.verification.unjudged]
    texts += [f"Export warned: {warning}" for warning in manifest.warnings]
    return list(map(without_folders, texts))  # Earlier releases left paths in their warnings.


def _require_verified(artifact: Artifact) -> None:
    if artifact.manifest.role == "stock":
        raise BadInputError(
            f"{artifact.folder} was exported only for comparison, and has passed no floor.",
            "Pass an artifact that `deploykit export` wrote.",
        )
    if artifact.manifest.verification.timing_only:
        raise BadInputError(
            f"{artifact.folder} is for timing only: its int8 ranges come from no real data, so "
            "its results in an app could be far off.",
            "Export it again with real samples, from --calibration or calibration(), or without "
            "--precision int8.",
        )


def _require_java_api(artifact: Artifact) -> None:
    manifest = artifact.manifest
    if artifact.backend.runtime != "executorch":
        raise BadInputError(
            f"{artifact.folder} is for {artifact.backend.title}, and the class is for ExecuTorch.",
            "Export the model without --backend, or load model.ptl with LiteModuleLoader.",
        )
    if not takes_and_returns_row_major(artifact.program):
        raise BadInputError(
            f"{artifact.program} has a channels-last input or output, and ExecuTorch's Java API "
            "takes every tensor for row-major, so the results would be wrong.",
            "Export the model again without the stock flow's recipe.",
        )
    if manifest.shares_state:
        raise BadInputError(
            f"The methods of {manifest.name} share state, and ExecuTorch's Java API gives each "
            "method its own memory, so their results would be wrong.",
            "Load it in C++, with a Module that has share_memory_arenas; or have the methods "
            "return their state and take it as an input.",
        )


def _render(template: str, values: dict[str, object]) -> bytes:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["literal"] = names.literal
    return templates.get_template(template).render(values).encode()
