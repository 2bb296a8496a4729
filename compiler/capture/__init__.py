"""From a Dynamo graph to ATen graphs (`trace`), and from each of those to a program (`lower`)."""
