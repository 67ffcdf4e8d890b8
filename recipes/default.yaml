# The tuned default, which adapts to the data.
{}
