"""The settings of Dynamo, Inductor and AOTAutograd."""
