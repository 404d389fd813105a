//! Tables of poses: KITTI's twelve numbers, TUM's eight, or columns under a header.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nalgebra::{Matrix3, Rotation3, Vector3};

use super::axes::Placement;
use crate::health::{Fault, heading_fault};
use crate::listing::read_text;
use crate::pose::Pose;

const TIME: &[&str] = &["headerstamp", "timestamp", "time", "stamp", "t", "ts", "sec", "secs", "seconds"];
const NANOSECONDS: &[&str] = &["nanosec", "nsec", "nsecs"];
const IMAGE: &[&str] = &["image", "filename", "file", "frame", "imagename", "imagepath"];
const YAW: &[&str] = &["yaw", "theta", "heading"];
/// What a column's name may end in, and what that multiplies it by.
#[rustfmt::skip]
const UNITS: [(&str, f64); 15] = [
    ("m", 1.0), ("meters", 1.0), ("metres", 1.0), ("cm", 1e-2), ("mm", 1e-3),
    ("rad", 1.0), ("radians", 1.0), ("deg", DEGREE), ("degrees", DEGREE),
    ("s", 1.0), ("sec", 1.0), ("seconds", 1.0), ("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9),
];
const DEGREE: f64 = std::f64::consts::PI / 180.0;

pub struct Row {
    /// In seconds.
    pub time: Option<f64>,
    /// The name or number of its image.
    pub image: Option<String>,
    pub placement: Placement,
}

/// A Unix time may be in seconds or in any thousandth of them. Its size says which.
pub fn seconds(time: f64) -> f64 {
    [(1e17, 1e9), (1e14, 1e6), (1e11, 1e3)]
        .into_iter()
        .find(|&(least, _)| time > least)
        .map_or(time, |(_, unit)| time / unit)
}

pub fn read(path: &Path) -> Result<Vec<Row>> {
    parse(&read_text(path)?)
}

/// The first number of each line.
pub fn read_times(path: &Path) -> Result<Vec<f64>> {
    let text = read_text(path)?;
    let lines = lines(&text).filter(|line| !line.is_comment());
    lines.map(|line| line.time(0, 1.0)).collect()
}

struct Line {
    number: usize,
    fields: Vec<String>,
}

/// Those that hold anything. Fields are parted by semicolons, tabs, commas or spaces: the first of these that is there.
fn lines(text: &str) -> impl Iterator<Item = Line> {
    let fields = |line: &str| match [';', '\t', ','].into_iter().find(|&delimiter| line.trim().contains(delimiter)) {
        Some('\t') if line.split_whitespace().all(|word| word.parse::<f64>().is_ok()) && !line.contains("\t\t") => {
            words(line)
        }
        None => words(line),
        Some(delimiter) => {
            let mut reader = csv::ReaderBuilder::new();
            let mut reader = reader.has_headers(false).delimiter(delimiter as u8).from_reader(line.as_bytes());
            reader
                .records()
                .flatten()
                .flat_map(|record| Vec::from_iter(record.iter().map(|field| field.trim().into())))
                .collect()
        }
    };
    let all = text
        .lines()
        .flat_map(|line| line.split('\r'))
        .zip(1..)
        .map(move |(line, number)| Line { number, fields: fields(line) });
    all.filter(|line| line.fields.iter().any(|field| !field.is_empty()))
}

fn words(line: &str) -> Vec<String> {
    line.split_whitespace().map(String::from).collect()
}

impl Line {
    fn is_comment(&self) -> bool {
        self.fields[0].starts_with('#')
    }

    fn field(&self, column: usize) -> Result<&str> {
        let field = self.fields.get(column).with_context(|| format!("line {} has too few columns", self.number))?;
        Ok(field)
    }

    /// A cell that is empty holds a pose that was lost.
    fn value(&self, column: usize) -> Result<f64> {
        let field = self.field(column)?;
        let value = if field.is_empty() { Ok(f64::NAN) } else { field.replacen(',', ".", 1).parse() };
        value.ok().with_context(|| format!("line {}: `{field}` is not a number", self.number))
    }

    /// Zero if there is no such column.
    fn scaled(&self, column: Option<Column>) -> Result<f64> {
        column.map_or(Ok(0.0), |(at, unit)| self.value(at).map(|value| value * unit))
    }

    fn time(&self, column: usize, unit: f64) -> Result<f64> {
        let time = seconds(self.value(column)? * unit);
        ensure!(time.is_finite(), "line {} has no time", self.number);
        Ok(time)
    }

    fn values<const N: usize>(&self, first: usize) -> Result<[f64; N]> {
        let values = (first..first + N).map(|column| self.value(column)).collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|at| values[at]))
    }

    /// Of a file that has no header.
    fn row(&self, columns: usize) -> Result<Row> {
        let count = self.fields.iter().rposition(|field| !field.is_empty()).map_or(0, |last| last + 1);
        ensure!(count == columns, "line {} has {count} numbers, and the first has {columns}", self.number);
        let (time, placement) = match columns {
            8 => (Some(self.time(0, 1.0)?), Placement::of_quaternion(self.values(1)?, self.values(4)?)),
            12 => {
                let matrix: [f64; 12] = self.values(0)?;
                let rotation = Matrix3::from_fn(|row, column| matrix[4 * row + column]);
                let is_rotation = (rotation * rotation.transpose() - Matrix3::identity()).norm() < 0.05;
                ensure!(is_rotation || rotation.sum().is_nan(), "line {} is not a 3 × 4 pose, row by row", self.number);
                (None, Placement { position: Vector3::new(matrix[3], matrix[7], matrix[11]), rotation })
            }
            _ => bail!(
                "line {} has {columns} columns, where KITTI's form has 12 and TUM's 8; any other needs a header, such as time,x,y,yaw",
                self.number
            ),
        };
        Ok(Row { time, image: None, placement })
    }
}

/// A column's place and unit.
type Column = (usize, f64);

struct Header {
    time: Option<Column>,
    nanoseconds: Option<Column>,
    image: Option<Column>,
    position: [Option<Column>; 3],
    yaw: Option<Column>,
    quaternion: Option<[Column; 4]>,
}

impl Header {
    /// None unless the line names an x and a y.
    fn of(line: &Line) -> Option<Header> {
        let name = |field: &String| {
            let lower = field.to_lowercase().replace('°', " deg");
            let mut words =
                Vec::from_iter(lower.split(|char: char| !char.is_alphanumeric()).filter(|word| !word.is_empty()));
            let unit = UNITS.iter().find(|(unit, _)| words.len() > 1 && words.last() == Some(unit));
            words.truncate(words.len() - usize::from(unit.is_some()));
            (
                words.into_iter().skip_while(|word| ["field", "pose"].contains(word)).collect::<String>(),
                unit.map_or(1.0, |unit| unit.1),
            )
        };
        let names = Vec::from_iter(line.fields.iter().skip_while(|field| *field == "#").map(name));
        let find = |known: &[&str]| {
            known.iter().find_map(|known| names.iter().position(|it| it.0 == *known)).map(|at| (at, names[at].1))
        };
        let axis =
            |prefixes: &[&str], axis: &str| prefixes.iter().find_map(|prefix| find(&[&format!("{prefix}{axis}")]));
        let position = ["x", "y", "z"].map(|name| axis(&["", "t", "p", "pos", "position", "prsr"], name));
        let quaternion = ["x", "y", "z", "w"].map(|name| axis(&["q", "quat", "orientation", "qrs"], name));
        let quaternion = quaternion.iter().all(Option::is_some).then(|| quaternion.map(Option::unwrap_or_default));
        position[0].and(position[1]).map(|_| Header {
            time: find(TIME),
            nanoseconds: find(NANOSECONDS),
            image: find(IMAGE),
            position,
            yaw: find(YAW),
            quaternion,
        })
    }

    fn check_radians(&self, lines: &[&Line]) -> Result<()> {
        let pose = |line: &&Line| {
            Ok(Pose {
                x: line.scaled(self.position[0])?,
                y: line.scaled(self.position[1])?,
                yaw: line.scaled(self.yaw)?,
            })
        };
        let mut poses = lines.iter().map(pose).collect::<Result<Vec<_>>>()?;
        poses.retain(|pose| pose.is_finite());
        ensure!(
            heading_fault(&poses) != Some(Fault::Degrees),
            "its yaw seems to be in degrees; name the column yaw_deg"
        );
        Ok(())
    }

    fn row(&self, line: &Line) -> Result<Row> {
        let value = |column| line.scaled(column);
        let position = [value(self.position[0])?, value(self.position[1])?, value(self.position[2])?];
        let placement = match (self.yaw, self.quaternion.map(|columns| columns.map(|column| value(Some(column))))) {
            (None, Some([x, y, z, w])) => Placement::of_quaternion(position, [x?, y?, z?, w?]),
            (None, None) => bail!("its header names no yaw, and no qx, qy, qz and qw"),
            (yaw, _) => {
                Placement { position: position.into(), rotation: *Rotation3::new(Vector3::z() * value(yaw)?).matrix() }
            }
        };
        let image = self.image.map(|(at, _)| line.field(at).map(String::from)).transpose()?;
        let time = |(at, unit)| {
            anyhow::Ok(line.time(at, unit)? + self.nanoseconds.map_or(Ok(0.0), |it| line.time(it.0, 1e-9))?)
        };
        Ok(Row { time: self.time.map(time).transpose()?, image, placement })
    }
}

fn parse(text: &str) -> Result<Vec<Row>> {
    let lines = Vec::from_iter(lines(text));
    let header = lines.iter().take(50).enumerate().find_map(|(at, line)| Some((at + 1, Header::of(line)?)));
    let data = Vec::from_iter(lines[header.as_ref().map_or(0, |it| it.0)..].iter().filter(|line| !line.is_comment()));
    let columns = data.first().context("it holds no pose")?.fields.iter().filter(|field| !field.is_empty()).count();
    match header {
        Some((_, header)) => {
            header.check_radians(&data).and_then(|()| data.iter().map(|line| header.row(line)).collect())
        }
        None => data.iter().map(|line| line.row(columns)).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::mutations;

    #[test]
    fn every_spelling_gives_the_same_pose() {
        let (sin, cos) = 0.25f64.sin_cos();
        for text in [
            "time,x,y,yaw\n1.5,2,-3,0.5".into(),
            "Run 7\r\n\r\n\"Time (ms)\";X [cm];Y_m;note;Heading (°);\r\n1500;200;-3,0;\"a;b\";28,64788976;\r\n;;;;;\r\n".into(),
            "\ty\tx\ttheta\tstamp\r0\t-3\t2\t.5\t15e-1".into(),
            format!("# ground truth, by hand\n  1.5  2 -3\t0 0 0 {sin} {cos} \n"),
            format!("# timestamp tx ty tz qw qx qy qz\n1.5 2 -3 0 {cos} 0 0 {sin}"),
            format!("1.5, 2, -3, 0, 0, 0, {}, {},", 2.0 * sin, 2.0 * cos),
        ] {
            let rows = parse(&text).unwrap_or_else(|error| panic!("{text}: {error}"));
            let Placement { position, rotation } = rows[0].placement;
            assert_eq!((rows.len(), rows[0].time, position), (1, Some(1.5), Vector3::new(2.0, -3.0, 0.0)), "{text}");
            assert!((rotation[(1, 0)] - 0.5f64.sin()).abs() < 1e-8, "{text}");
        }
    }

    #[test]
    fn what_is_ambiguous_or_damaged_is_named() {
        for (text, words) in [
            ("0,1,2,3", "needs a header"),
            ("t,x,y\n0,1,2", "no yaw"),
            ("t,x,y,yaw\n0,1,2,3\n1,one,2,3", "line 3: `one`"),
            ("0 0 0 0 0 0 0 1\n1 0 0 0 0 0", "line 2 has 6"),
            ("1 2 3 4 5 6 7 8 9 10 11 12", "not a 3 × 4 pose"),
        ] {
            let error = parse(text).err().unwrap().to_string();
            assert!(error.contains(words), "{error}");
        }
    }

    #[test]
    fn damage_gives_an_error_or_finite_times() {
        for whole in
            ["# t;x;y;qx;qy;qz;qw\n1;2;3;0;0;0;1\n", "1 0 0 0 0 1 0 0 0 0 1 0\n", "1,2,3,4,0,0,0,1\n2,2,3,4,0,0,0,1"]
        {
            for bytes in mutations(whole.as_bytes(), 3000) {
                let rows = parse(&String::from_utf8_lossy(&bytes)).unwrap_or_default();
                assert!(rows.iter().flat_map(|row| row.time).all(f64::is_finite));
            }
        }
    }
}
