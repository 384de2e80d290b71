"""Reads the samples that drive() is called with, from calibration() or from files."""

from itertools import islice
from pathlib import Path
from typing import Any

from deploykit.formats.options import ExportOptions
from deploykit.frontend.media_files import MOST_FILES, MediaFiles, without_folders
from deploykit.frontend.method_set import MethodSet
from deploykit.frontend.sample_files import find_files
from deploykit.frontend.user_code import blamed_on
from deploykit.support.errors import BadInputError
from deploykit.support.progress import log


def driving_samples(methods: MethodSet, options: ExportOptions) -> tuple[list[Any], list[str]]:
    """Returns the samples, and warnings about what was left out, which name no absolute path."""
    whole, warnings = methods.whole, list[str]()
    if options.calibration:
        if not whole.preprocess:
            raise BadInputError(
                f"{methods.name} has drive() but no preprocess(), so it cannot read "
                f"{options.calibration}.",
                "Define preprocess(path), which returns a sample for drive().",
            )
        remedy = "Correct it, or have it return None for such a file."
        files = find_files(Path(options.calibration))
        media = MediaFiles(files, whole.preprocess, "preprocess() on", remedy)
        samples = [sample for _, sample in islice(media, MOST_FILES)]
        for failure in media.failures:
            if not samples:
                raise failure
            warnings.append(without_folders(failure.message))
            log.warning("%s", warnings[-1])
    else:
        with blamed_on("calibration()"):
            samples = list(islice(whole.calibration(), MOST_FILES)) if whole.calibration else []
    if not (samples or whole.workload) or (options.calibration and not samples):
        raise BadInputError(
            f"{options.calibration or methods.name} has no sample for drive().",
            "Have calibration() yield some, or pass files that preprocess() can read with "
            "--calibration.",
        )
    return samples, warnings
