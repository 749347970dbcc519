// The floor map: a marker for each device, and an arrow from each witness to the node that it accuses.

import { createElement, createSvgElement, setAttributes, setText } from "./dom.js";
import { computeLayout, GRID_COLUMN_SPACING } from "./map-layout.js";
import { createMarker, isDistrusted } from "./states.js";

const MARGIN_PX = 42;
const MAX_UNZOOMED_SPACING_PX = 160;
const FULL_SIZE_SPACING_PX = 50; // At a smaller spacing, markers shrink and only highlighted nodes have labels.
const MIN_MARKER_SCALE = 0.27;
const MAX_MARKER_SCALE = 1.35;
const MIN_HIGHLIGHTED_SCALE = 0.85;
const MARKER_RADIUS_PX = 10;
const HALO_RADIUS_PX = 15;
const LABEL_OFFSET_PX = 15;
const TAG_OFFSET_PX = 6;
const MARKER_CLEARANCE_PX = 12;
const ARROWHEAD_CLEARANCE_PX = 19;
const CHARACTER_WIDTH_PX = 7;
const MIN_LABEL_LENGTH = 6;
const HIGHLIGHTED_LABEL_LENGTH = 24;
const MAX_FOCUSABLE_NODES = 50; // In a larger fleet, keyboard users select from the table.
const MAX_ZOOM = 64;
const WHEEL_DELTA_PER_DOUBLING = 200;
const DRAG_THRESHOLD_PX = 5;

const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
const roundCoordinate = (value) => Number(value.toFixed(1));

// Keeps the end, because that is where device names usually differ.
function truncateLabel(label, maxLength) {
  return label.length > maxLength ? `…${label.slice(1 - maxLength)}` : label;
}

function buildArrowPath([startX, startY], [endX, endY], markerScale) {
  const length = Math.hypot(endX - startX, endY - startY) || 1;
  const getPointAt = (distance) => [
    roundCoordinate(startX + ((endX - startX) * distance) / length),
    roundCoordinate(startY + ((endY - startY) * distance) / length),
  ];
  const tailDistance = Math.min(MARKER_CLEARANCE_PX * markerScale, length / 3);
  const headClearance = ARROWHEAD_CLEARANCE_PX * Math.max(markerScale, MIN_HIGHLIGHTED_SCALE);
  return `M${getPointAt(tailDistance)}L${getPointAt(Math.max(length - headClearance, length / 2))}`;
}

export class FleetMap {
  #svg;
  #onSelect;
  #stretch;
  #linkPath = createSvgElement("path", { class: "links" });
  #arrowLayer = createSvgElement("g");
  #gridLabel = createSvgElement("text");
  #nodeLayer = createSvgElement("g");
  #highlightLayer = createSvgElement("g");
  #nodeViews = new Map();
  #scene = { nodes: [], accusations: [] };
  #layout = computeLayout([]);
  #viewport = { zoom: 1, panX: 0, panY: 0 }; // pan in pixels
  #selectionOffset = null; // {x, y} in pixels from the centre
  #isDragging = false;

  // `onSelect` receives a device name. With `stretch`, the two axes are scaled separately to fill the container.
  constructor(container, { onSelect, zoomable = false, stretch = false }) {
    this.#onSelect = onSelect;
    this.#stretch = stretch;
    const arrowhead = createSvgElement(
      "marker",
      { id: "arrow", viewBox: "0 -4 8 8", refX: 6, markerWidth: 5, markerHeight: 5, orient: "auto" },
      createSvgElement("path", { d: "M0-4L8 0L0 4z" }),
    );
    const layers = [this.#linkPath, this.#arrowLayer, this.#gridLabel, this.#nodeLayer, this.#highlightLayer];
    this.#svg = createSvgElement("svg", { role: "group", "aria-label": "Map of the fleet" }, arrowhead, layers);
    container.append(this.#svg);
    if (zoomable) {
      this.#enablePanning();
      this.#enableWheelZoom();
      container.append(this.#createZoomControls());
    }
    new ResizeObserver(() => this.#render()).observe(container);
  }

  // `scene.nodes` are the API's device rows, with optional `tag`, `speaking` and `dimmed`. `scene.links` and
  // `scene.accusations` are pairs of names, and `scene.selected` is a name.
  update(scene) {
    const hasSelectionChanged = scene.selected !== this.#scene.selected;
    this.#scene = scene;
    this.#layout = computeLayout(scene.nodes);
    this.#render();
    if (hasSelectionChanged) this.#zoomBy(1);
  }

  // Returns `project`, which maps metres to pixels, and the distance between neighbours in pixels.
  #createProjection(width, height) {
    const { bounds, spacing } = this.#layout;
    const { zoom, panX, panY } = this.#viewport;
    const fitX = (width - 2 * MARGIN_PX) / (bounds.width || Number.EPSILON);
    const fitY = (height - 2 * MARGIN_PX) / (bounds.height || Number.EPSILON);
    const maxScale = Math.min(MAX_UNZOOMED_SPACING_PX / spacing, this.#stretch ? Infinity : Math.min(fitX, fitY));
    const scaleX = zoom * Math.min(fitX, maxScale);
    const scaleY = zoom * Math.min(fitY, maxScale);
    const project = ([x, y]) => [
      roundCoordinate(width / 2 + panX + (x - bounds.left - bounds.width / 2) * scaleX),
      roundCoordinate(height / 2 + panY + (y - bounds.top - bounds.height / 2) * scaleY),
    ];
    return { project, spacingPx: spacing * Math.min(scaleX, scaleY) };
  }

  #render() {
    const { clientWidth: width, clientHeight: height } = this.#svg;
    if (!width) return;
    const { nodes, links = [], accusations, selected } = this.#scene;
    const { positions, gridOrigin } = this.#layout;
    const { project, spacingPx } = this.#createProjection(width, height);
    const points = new Map([...positions].map(([name, position]) => [name, project(position)]));
    const markerScale = clamp(spacingPx / FULL_SIZE_SPACING_PX, MIN_MARKER_SCALE, MAX_MARKER_SCALE);
    const selectedPoint = points.get(selected);
    this.#selectionOffset = selectedPoint && { x: selectedPoint[0] - width / 2, y: selectedPoint[1] - height / 2 };
    this.#svg.classList.toggle("dense", spacingPx < FULL_SIZE_SPACING_PX);

    for (const [name, view] of this.#nodeViews) {
      if (points.has(name)) continue;
      view.element.remove();
      this.#nodeViews.delete(name);
    }
    for (const node of nodes) {
      const labelWidthPx = node.place ? spacingPx : GRID_COLUMN_SPACING * spacingPx;
      this.#renderNode(node, points.get(node.name), markerScale, labelWidthPx);
    }
    const getSegments = (namePairs) =>
      namePairs.map((names) => names.map((name) => points.get(name))).filter((ends) => ends.every(Boolean));
    const linkSegments = getSegments(links).map(([start, end]) => `M${start}L${end}`);
    setAttributes(this.#linkPath, { d: linkSegments.join("") });
    this.#renderArrows(getSegments(accusations), markerScale);
    this.#renderGridLabel(gridOrigin && project(gridOrigin), markerScale);
  }

  #renderNode(node, point, markerScale, labelWidthPx) {
    const view = this.#nodeViews.get(node.name) ?? this.#addNodeView(node.name);
    if (view.state !== node.state) {
      view.symbol.lastChild.replaceWith(createMarker(node.state, node.kind === "appliance"));
      view.state = node.state;
    }
    const isSelected = node.name === this.#scene.selected;
    const isHighlighted = isSelected || Boolean(node.tag) || isDistrusted(node.state);
    const layer = isHighlighted ? this.#highlightLayer : this.#nodeLayer;
    // Moving an element to another parent would remove its keyboard focus.
    if (view.element.parentNode !== layer && !view.element.matches(":focus-visible")) layer.append(view.element);

    const classNames = [
      "node",
      node.state,
      isHighlighted && "highlighted",
      isSelected && "selected",
      !node.online && "offline",
      node.speaking && "speaking",
      node.dimmed && "dimmed",
      node.tag && "tagged",
    ];
    setAttributes(view.element, {
      class: classNames.filter(Boolean).join(" "),
      transform: `translate(${point})`,
      tabindex: this.#scene.nodes.length <= MAX_FOCUSABLE_NODES ? 0 : -1,
      "aria-label": [node.name, node.state, !node.online && "offline", node.tag].filter(Boolean).join(", "),
    });
    const scale = isHighlighted ? Math.max(markerScale, MIN_HIGHLIGHTED_SCALE) : markerScale;
    setAttributes(view.symbol, { transform: `scale(${scale.toFixed(2)})` });
    setAttributes(view.label, { y: Math.round(MARKER_RADIUS_PX * scale + LABEL_OFFSET_PX) });
    setAttributes(view.tag, { y: -Math.round(HALO_RADIUS_PX * scale + TAG_OFFSET_PX) });
    const fittingLength = Math.max(Math.floor(labelWidthPx / CHARACTER_WIDTH_PX), MIN_LABEL_LENGTH);
    const maxLabelLength = isHighlighted ? HIGHLIGHTED_LABEL_LENGTH : fittingLength;
    setText(view.label, truncateLabel(node.label || node.name, maxLabelLength));
    setText(view.tag, node.tag ?? "");
  }

  #addNodeView(name) {
    const onclick = () => {
      if (!this.#isDragging) this.#onSelect(name);
    };
    const onkeydown = (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      this.#onSelect(name);
    };
    const halo = createSvgElement("circle", { class: "halo", r: HALO_RADIUS_PX });
    const markerPlaceholder = createSvgElement("g");
    const symbol = createSvgElement("g", {}, halo, markerPlaceholder);
    const label = createSvgElement("text", { class: "name" });
    const tag = createSvgElement("text", { class: "tag" });
    const attributes = { role: "button", "data-name": name, onclick, onkeydown };
    const element = createSvgElement("g", attributes, createSvgElement("title", {}, name), symbol, label, tag);
    const view = { element, symbol, label, tag, state: null };
    this.#nodeViews.set(name, view);
    return view;
  }

  // Reuses the arrow elements, so that their CSS animation does not restart.
  #renderArrows(segments, markerScale) {
    const arrows = this.#arrowLayer.children;
    while (arrows.length > segments.length) this.#arrowLayer.lastChild.remove();
    while (arrows.length < segments.length) {
      this.#arrowLayer.append(createSvgElement("path", { class: "accusation", "marker-end": "url(#arrow)" }));
    }
    segments.forEach(([start, end], index) => {
      setAttributes(arrows[index], { d: buildArrowPath(start, end, markerScale) });
    });
  }

  #renderGridLabel(originPoint, markerScale) {
    setText(this.#gridLabel, originPoint ? "No position given" : "");
    if (!originPoint) return;
    const [x, y] = originPoint;
    setAttributes(this.#gridLabel, { x: x - MARKER_RADIUS_PX, y: y - MARKER_CLEARANCE_PX * markerScale - 8 });
  }

  // Keeps `pivot` ({x, y} in pixels from the centre) fixed. Without a pivot, it centres the selected device.
  #zoomBy(factor, pivot = null) {
    const centre = { x: 0, y: 0 };
    const source = pivot ?? this.#selectionOffset ?? centre;
    const target = pivot ?? centre;
    const zoom = clamp(this.#viewport.zoom * factor, 1, MAX_ZOOM);
    const ratio = zoom / this.#viewport.zoom;
    const isZoomed = zoom > 1;
    this.#viewport = {
      zoom,
      panX: isZoomed ? target.x + (this.#viewport.panX - source.x) * ratio : 0,
      panY: isZoomed ? target.y + (this.#viewport.panY - source.y) * ratio : 0,
    };
    this.#svg.classList.toggle("zoomed", isZoomed);
    this.#render();
  }

  #enablePanning() {
    let previousEvent = null;
    this.#svg.onpointerdown = (event) => {
      previousEvent = event;
      this.#isDragging = false;
    };
    this.#svg.onpointermove = (event) => {
      if (!previousEvent || !event.buttons || !event.isPrimary || this.#viewport.zoom === 1) return;
      const deltaX = event.clientX - previousEvent.clientX;
      const deltaY = event.clientY - previousEvent.clientY;
      if (!this.#isDragging && Math.hypot(deltaX, deltaY) < DRAG_THRESHOLD_PX) return;
      this.#viewport.panX += deltaX;
      this.#viewport.panY += deltaY;
      previousEvent = event;
      this.#isDragging = true;
      this.#render();
    };
  }

  #enableWheelZoom() {
    this.#svg.addEventListener("wheel", (event) => {
      if (!event.ctrlKey) return; // A touchpad pinch also sets ctrlKey. Without it, the wheel scrolls the page.
      event.preventDefault();
      const { left, top, width, height } = this.#svg.getBoundingClientRect();
      const pivot = { x: event.clientX - left - width / 2, y: event.clientY - top - height / 2 };
      this.#zoomBy(2 ** (-event.deltaY / WHEEL_DELTA_PER_DOUBLING), pivot);
    });
  }

  #createZoomControls() {
    const createButton = (text, label, factor) =>
      createElement("button", { "aria-label": label, title: label, onclick: () => this.#zoomBy(factor) }, text);
    return createElement(
      "div",
      { class: "zoom-controls" },
      createButton("+", "Zoom in", 2),
      createButton("−", "Zoom out", 0.5),
      createButton("⤢", "Show all", 0),
    );
  }
}
