// The positions of devices on the map, in metres.

export const GRID_COLUMN_SPACING = 2; // in multiples of the node spacing, which leaves room for labels
const GRID_TOP_GAP = 1.5;

function computeBounds(points) {
  if (points.length === 0) return { left: 0, top: 0, width: 0, height: 0 };
  const xValues = points.map(([x]) => x);
  const yValues = points.map(([, y]) => y);
  const left = Math.min(...xValues);
  const top = Math.min(...yValues);
  return { left, top, width: Math.max(...xValues) - left, height: Math.max(...yValues) - top };
}

// Estimates the distance between neighbours, whether they cover an area or lie along a line.
function estimateSpacing({ width, height }, pointCount) {
  if (pointCount === 0) return 1;
  const areaSpacing = Math.sqrt((width * height) / pointCount);
  const lineSpacing = (width + height) / 2 / pointCount;
  return Math.max(areaSpacing, lineSpacing) || 1;
}

// Nodes without a position are arranged in a grid below the others. `gridOrigin` is null if there are none.
export function computeLayout(nodes) {
  const positions = new Map(nodes.filter((node) => node.place).map((node) => [node.name, node.place]));
  const { left, top, width, height } = computeBounds([...positions.values()]);
  const spacing = estimateSpacing({ width, height }, positions.size);

  const gridNodes = nodes.filter((node) => !node.place);
  const columnWidth = GRID_COLUMN_SPACING * spacing;
  const columnCount = Math.max(Math.ceil(Math.sqrt(gridNodes.length)), Math.floor(width / columnWidth) + 1);
  const gridTop = top + height + GRID_TOP_GAP * spacing;
  gridNodes.forEach((node, index) => {
    const column = index % columnCount;
    const row = Math.floor(index / columnCount);
    positions.set(node.name, [left + column * columnWidth, gridTop + row * spacing]);
  });
  return {
    positions,
    spacing,
    bounds: computeBounds([...positions.values()]),
    gridOrigin: gridNodes.length > 0 ? [left, gridTop] : null,
  };
}
