"""From a batch's output lines to the columns beside its table's rows."""
