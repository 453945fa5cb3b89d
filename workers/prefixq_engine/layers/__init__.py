"""Building blocks of models. A layer owns weights; its state comes with the step."""
