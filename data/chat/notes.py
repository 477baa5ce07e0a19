"""What was not used as it came, in rows that were kept. The report prints each after its count."""

CUT_OFF = "replies were cut off in the data, and get no stop token"
EMPTY = "replies are empty, and are not supervised"
UNPROMPTED = "replies follow no user or tool message, and are context only"
PAST_THE_LENGTH = "replies start beyond data.max_length, and are left out"
OVER_THE_CAP = "replies are beyond data.samples_per_conversation, and are left out"
THINKING_OFF = (
    "replies lose their reasoning, because the template's thinking is off (see data.template_options)"
)
NO_THINKING = "replies lose their reasoning, because the template knows none (data.reasoning=keep keeps it)"
NO_REASONING = (
    "replies have no reasoning although the template's thinking is on (see data.template_options and "
    "data.regenerate)"
)
TOOLS_IGNORED = "rows have a list of tools, which the template ignores"
OTHER_TOKENIZER = "replies have token_ids from another tokenizer, so their text is used"
