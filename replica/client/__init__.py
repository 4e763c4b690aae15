"""The client: its public calls in `core`, and the handles, data, feeds and records behind them."""
