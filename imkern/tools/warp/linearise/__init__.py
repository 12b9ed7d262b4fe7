"""The Jacobians of rows' gaps with respect to the edited weight."""
