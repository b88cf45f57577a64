"""The names of PostgreSQL's functions and operators on text and JSON that the engine may compute."""

from rewriter.physical.operations import TEXTUAL

SYNONYMS = {"char_length": "length", "character_length": "length", "position": "strpos", "^@": "starts_with"}
STRING_NAMES = {name for op in TEXTUAL if isinstance(name := op.value.implements, str)}
STRING_NAMES |= {*SYNONYMS, "lower", "upper", "substring", "substr", "||", "concat", "concat_ws"}
TAKING_TEXT = STRING_NAMES - {"octet_length"}  # These ignore the padding of a char(n), as patterns do not.
PATTERN_OPERATORS = {negation + name for negation in ("", "!") for name in ("~~", "~~*", "~", "~*")}
PATTERN_FUNCTIONS = {"regexp_like", "regexp_match", "regexp_replace", "regexp_substr"}
PATH_NAMES = {"->", "->>", "#>", "#>>", "jsonb_extract_path", "jsonb_extract_path_text", "json_extract_path_text"}
JSON_NAMES = {*PATH_NAMES, "@>", "<@", "?", "?|", "?&", "jsonb_exists", "jsonb_typeof", "jsonb_array_length"}
TEXT_NAMES = STRING_NAMES | PATTERN_OPERATORS | PATTERN_FUNCTIONS | JSON_NAMES
