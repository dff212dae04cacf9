//! Judging one series. Everything here is a pure function of its points.
//!
//! A working set swings, so a leak shows in the floor. The series is cut into equal windows, and a line is pushed up
//! from below until it touches the series in each. It grows if one rising line touches, or nearly touches, them all.
//! The swing's period is unknown, so several numbers of windows are tried, and fewer have to fit more closely.

/// Seconds and a value. A series is in order of time.
pub type Point = (f64, f64);

/// Nothing is concluded from fewer seconds.
pub const LEAST_SECONDS: f64 = 2.5;

/// A climb that takes less of a run is sudden.
pub const GRADUAL_SHARE: f64 = 0.35;

/// Numbers of windows, each with how far the floor may stray from the line, as a share of its rise.
const SCALES: [(usize, f64); 5] = [(12, 0.2), (8, 0.18), (6, 0.14), (4, 0.07), (3, 0.03)];
/// Growth may begin late. These are the shares of the series that are passed over, each with the seconds that must be
/// left: a short job's last phase is no trend.
const STARTS: [(f64, f64); 7] =
    [(0.03, 2.0), (0.12, 2.0), (0.3, 2.5), (0.5, 3.0), (0.7, 6.0), (0.85, 60.0), (0.95, 120.0)];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Flat,
    /// It grew, and then stopped.
    Levelled,
    /// It grew, and has neither stopped nor kept to one rate.
    Unsettled,
}

/// The points between two shares of the series' time.
pub fn part(points: &[Point], from: f64, to: f64) -> &[Point] {
    let (Some(&(first, _)), Some(&(last, _))) = (points.first(), points.last()) else { return points };
    let index = |share: f64| match share {
        1.0.. => points.len(),
        _ => points.partition_point(|&(time, _)| time < first + share * (last - first)),
    };
    &points[index(from)..index(to)]
}

pub fn seconds(points: &[Point]) -> f64 {
    points.first().zip(points.last()).map_or(0.0, |(first, last)| last.0 - first.0)
}

pub fn lowest(points: &[Point]) -> Option<f64> {
    points.iter().map(|point| point.1).reduce(f64::min)
}

pub fn highest(points: &[Point]) -> Option<f64> {
    points.iter().map(|point| point.1).reduce(f64::max)
}

pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    Some((values.get(values.len().checked_sub(1)? / 2)? + values[values.len() / 2]) / 2.0)
}

/// The median of the slopes between pairs of points, which a few strays do not move.
fn slope(points: &[Point]) -> Option<f64> {
    let pairs = points.iter().enumerate().flat_map(|(index, a)| points[index + 1..].iter().map(move |b| (a, b)));
    median(pairs.filter(|(a, b)| b.0 > a.0).map(|(a, b)| (b.1 - a.1) / (b.0 - a.0)).collect())
}

/// Where a line that rises at `rate` first touches each window from below.
fn floor(windows: &[&[Point]], rate: f64) -> Option<Vec<Point>> {
    let height = |point: &Point| point.1 - rate * point.0;
    windows.iter().map(|window| window.iter().copied().min_by(|a, b| height(a).total_cmp(&height(b)))).collect()
}

/// How far the floor would move if each window had missed its lowest point, on average.
fn jitter(windows: &[&[Point]], rate: f64) -> Option<f64> {
    let gaps = windows.iter().map(|window| {
        let mut heights: Vec<_> = window.iter().map(|(time, value)| value - rate * time).collect();
        heights.sort_by(f64::total_cmp);
        Some(heights.get(1)? - heights[0])
    });
    Some(gaps.sum::<Option<f64>>()? / windows.len() as f64)
}

/// The rate of the floor, if it rises evenly at this scale.
fn even_rise(points: &[Point], (count, tolerance): (usize, f64)) -> Option<f64> {
    let share = |index: usize| index as f64 / count as f64;
    let windows: Vec<_> = (0..count).map(|index| part(points, share(index), share(index + 1))).collect();
    let level = floor(&windows, 0.0)?;
    let touches = floor(&windows, slope(&floor(&windows, slope(&level)?)?)?)?;
    let rate = slope(&touches)?;
    let rise = rate * seconds(points);
    let heights: Vec<_> = touches.iter().map(|&(time, value)| (time, value - rate * time)).collect();
    let is_straight = highest(&heights)? - lowest(&heights)? <= tolerance * rise;
    // Uneven growth counts too, if no window is spared. Chance puts eight windows in order once in 40,320 times.
    let always_rises = level.windows(2).all(|pair| pair[1].1 - pair[0].1 > 0.1 * rise / count as f64);
    let is_relentless = count >= 8 && always_rises;
    // A few troughs can line up by chance, and then the crests do not follow.
    let crests_follow = count > 4 || (always_rises && highest(windows[count - 1])? - highest(windows[0])? > 0.4 * rise);
    let is_above_noise = count >= 8 || rise > 3.0 * jitter(&windows, rate)?;
    let (early, late) = (&touches[..=count / 2], &touches[(count - 1) / 2..]);
    let keeps_pace = slope(late)? >= 0.7 * slope(early)?;
    (rate > 0.0 && (is_straight || is_relentless) && crests_follow && is_above_noise && keeps_pace).then_some(rate)
}

/// The rate for each second, if the series is still growing at its end and has risen by `least_rise` that way.
pub fn growth(points: &[Point], least_rise: f64) -> Option<f64> {
    STARTS.into_iter().find_map(|(start, least_seconds)| {
        let (judged, is_late) = (part(points, start, 1.0), start > 0.2);
        let scales = SCALES.into_iter().filter(|&(count, _)| !is_late || count >= 6);
        let is_enough = |rate: &f64| seconds(judged) >= least_seconds && rate * seconds(judged) >= least_rise;
        let rate = scales.filter_map(|scale| even_rise(judged, scale)).find(is_enough)?;
        // The last tooth of a sawtooth is a rising line too, but gets no higher than those before.
        let earlier = highest(part(points, 0.1, start.max(0.1))).unwrap_or(f64::MIN);
        let is_higher = !is_late || highest(judged)? - earlier > 0.5 * rate * seconds(judged);
        // So is the tail of a curve that is flattening out, if it is short enough.
        let before = part(points, 1.5 * start - 0.5, start);
        let is_tail = start > 0.6 && gain(before) > 1.5 * rate * seconds(before);
        (is_higher && !is_tail).then_some(rate)
    })
}

/// For a series that is not growing. Its first moments, in which every program grows, do not count.
pub fn shape(points: &[Point], least_rise: f64) -> Shape {
    let judge = || {
        let start = (1.0 / seconds(points)).max(0.03_f64.min(60.0 / seconds(points))).min(0.2);
        let (first, last) = (part(points, start, 1.0).first()?.1, lowest(part(points, 0.93, 1.0))?);
        let rise = (lowest(part(points, 0.5, 1.0))? - first).max(last - highest(part(points, 0.0, 0.5))?);
        let overshoot = last - highest(part(points, 0.0, 0.82))?;
        Some(match rise > least_rise.max(0.1 * last) {
            false => Shape::Flat,
            true if overshoot > least_rise.max(0.04 * rise) => Shape::Unsettled,
            true => Shape::Levelled,
        })
    };
    judge().unwrap_or(Shape::Flat)
}

/// The floor at the end of a series that grows at `rate`.
pub fn last_floor(points: &[Point], rate: f64) -> Option<f64> {
    let (time, value) = floor(&[part(points, 0.7, 1.0)], rate)?[0];
    Some(value + rate * (points.last()?.0 - time))
}

/// How much higher the floor is in the last quarter than in the first. That is scaled to the whole time, but not past
/// what the series has reached.
pub fn gain(points: &[Point]) -> f64 {
    let [first, last] = [0.0, 0.75].map(|from| lowest(part(points, from, from + 0.25)).unwrap_or(0.0));
    ((last - first) / 0.75).min(highest(part(points, 0.75, 1.0)).unwrap_or(0.0) - first)
}

/// The series up to its highest point near the end. Sites show a program's last frees sooner than its counters do.
pub fn before_last_fall(points: &[Point]) -> &[Point] {
    let end = points.len() - part(points, 0.85, 1.0).len()..points.len();
    end.max_by(|&a, &b| points[a].1.total_cmp(&points[b].1)).map_or(points, |last| &points[..=last])
}

/// Whether the floor, after the first eighth, rises and at no time gives up much of that rise.
pub fn never_falls(points: &[Point]) -> bool {
    let floor = |index: u8| lowest(part(points, f64::from(index) / 8.0, f64::from(index + 1) / 8.0));
    let floors: Vec<_> = (1..8).filter_map(floor).collect();
    let rise = floors.last().zip(floors.first()).map_or(0.0, |(last, first)| last - first);
    rise > 0.0 && floors.windows(2).all(|pair| pair[0] - pair[1] <= 0.05 * rise)
}

/// [`growth`], for an estimate from samples, which can wander upwards by chance.
pub fn steady_growth(points: &[Point], least_rise: f64) -> Option<f64> {
    (never_falls(points) && gain(points) >= least_rise / 2.0).then(|| growth(points, least_rise)).flatten()
}

/// The last stretch in which a series went from near its lowest to near its highest.
pub fn last_rise(points: &[Point]) -> Option<&[Point]> {
    let (low, high) = (lowest(points)?, highest(points)?);
    let [bottom, top] = [0.1, 0.9].map(|share| low + share * (high - low));
    let start = points.iter().rposition(|point| point.1 <= bottom)?;
    Some(&points[start..=start + points[start..].iter().position(|point| point.1 >= top)?])
}

/// The rate of a series that took several steps, and a good part of its time, to climb to its end. It is for a job
/// that has run out of memory too soon for [`growth`].
pub fn climb(points: &[Point], least_rise: f64) -> Option<f64> {
    let (low, high, climb) = (lowest(points)?, highest(points)?, last_rise(points)?);
    let rises = || climb.windows(2).map(|pair| pair[1].1 - pair[0].1);
    let is_gradual = rises().filter(|&rise| rise > 0.0).count() >= 3 && rises().all(|rise| rise < 0.5 * (high - low));
    let is_long = seconds(climb) >= GRADUAL_SHARE * seconds(points) && seconds(climb) > 0.0;
    (high - low >= least_rise && is_gradual && is_long).then(|| rises().sum::<f64>() / seconds(climb))
}

/// [`gain`] for a series that is looked at too seldom to see its troughs. If it falls by more than it seems to have
/// gained, its floor may be one usual step lower than was seen.
pub fn sure_gain(points: &[Point]) -> f64 {
    let (gain, steps) = (gain(points), || points.windows(2).map(|pair| pair[1].1 - pair[0].1));
    let usual_step = median(steps().filter(|&step| step > 0.0).collect()).unwrap_or(0.0);
    if steps().any(|step| -step > gain) { gain - usual_step / 0.75 } else { gain }
}
