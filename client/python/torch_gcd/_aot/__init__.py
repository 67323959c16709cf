"""The route through AOTAutograd, which hands over forward and backward as graphs of plain ops."""
