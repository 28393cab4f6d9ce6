"""Reports: what the commands print about a dataset.

build     `build_summary`
plan      `layout_costs`
inspect   `summary` gathers the figures, `tables` words them, `overview` and `page` lay them out;
          `blend_summary` for a blend
show      `pack_view`, with `document_text` and `source_lines`;
          `step_view` and `run_steps` for a step

`phrases` has what several of them say.
"""
