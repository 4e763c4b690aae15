"""Collective algorithms as plans: what each member copies and reduces, round by round."""
