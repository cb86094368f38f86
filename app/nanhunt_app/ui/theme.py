"""Gradio in the report's colours, with fonts that need no download."""

from gradio import themes

THEME = themes.Base(
    primary_hue="indigo",
    secondary_hue="indigo",
    neutral_hue="zinc",
    font=[themes.Font(name) for name in ("Inter", "system-ui", "sans-serif")],
    font_mono=[themes.Font(name) for name in ("ui-monospace", "JetBrains Mono", "Menlo", "Consolas", "monospace")],
).set(
    body_background_fill="#f7f7f8",
    body_background_fill_dark="#0f0f11",
    body_text_color_subdued="*neutral_600",
    block_background_fill_dark="*neutral_900",
    block_radius="12px",
    block_title_text_color="*body_text_color",
    block_title_text_color_dark="*body_text_color",
    block_title_text_weight="600",
    input_border_width="1px",
    input_background_fill_dark="*neutral_800",
    button_border_width="1px",
    button_primary_background_fill="*primary_600",
    button_primary_background_fill_hover="*primary_700",
    button_primary_border_color="*primary_600",
    button_secondary_background_fill="white",
    button_secondary_background_fill_dark="*neutral_900",
    button_secondary_background_fill_hover="*neutral_100",
    button_secondary_background_fill_hover_dark="*neutral_800",
    button_secondary_border_color_dark="*neutral_700",
    button_small_text_weight="600",
)
