"""The checks. Each mends the draft as it reports, so that the next one meets only faults of its own."""

from mlmkit.vocab.checks import entries, merges, specials, steps
from mlmkit.vocab.draft import Draft
from mlmkit.vocab.faults import Fault

# After these, the tokenizers library can load the draft and encode with it.
TO_RUN = (merges.unsplit_merges, merges.foreign_merges, entries.holes, entries.unknown_token)
ALL = (
    steps.class_disagrees,
    *TO_RUN,
    entries.conflicting_ids,
    entries.duplicate_ids,
    specials.absent_specials,
    specials.missing_roles,
    specials.special_letters,
    specials.lost_entries,
    specials.mask_matching,
    entries.missing_bytes,
    entries.spanning_tokens,
    steps.post_processor,
    steps.decoder,
    steps.lost_capitals,
    merges.dropout,
)


def mend(draft: Draft) -> list[Fault]:
    """Find the draft's faults, and mend in place those that can be."""
    return [fault for check in ALL for fault in check(draft)]
