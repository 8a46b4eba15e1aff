"""What a job takes over from one of our models that it starts from: its cleaning, its context and its grounding."""

from dataclasses import asdict
from typing import Any

from offrl.data.grounding.grounder import GROUNDING_FOLDER, Grounder
from offrl.models.metadata import ModelMetadata
from offrl.models.sources import our_model
from offrl.pipeline.job import Job


def cleaning_section(metadata: ModelMetadata) -> dict[str, Any]:
    """The `clean` of a job that follows this model. Where an early model's log was masked, so are its chats."""
    return {key: value for key, value in asdict(metadata.cleaning.for_logs).items() if key != "masks_logs"}


def inherited_settings(job: Job) -> dict[str, Any]:
    """By dotted key, the parent model's value for each of those settings that the job leaves out."""
    parent = our_model(job.model)
    if not parent:
        return {}
    metadata = ModelMetadata.read(parent)
    shown = metadata.prompt_format
    sections: dict[str, dict[str, Any]] = {"clean": cleaning_section(metadata), "grounding": {}}
    sections["context"] = {key: getattr(shown, key) for key in ("window", "sliding", "max_new_tokens", "template")}
    sections["context"]["include"] = [role for role in shown.roles if role in ("system", "tool")]
    if parent.has(GROUNDING_FOLDER):
        grounder = Grounder.of_model(parent, job.grounding.retriever or job.grounding.articles)
        sections["grounding"] = {"fields": grounder.fields, "count": grounder.count, "words": grounder.words}
        if grounder.articles and not job.grounding.retrieves:
            sections["grounding"]["articles"] = parent.uri
    return {
        f"{name}.{key}": value
        for name, section in sections.items()
        for key, value in section.items()
        if key not in getattr(job, name).model_fields_set
    }
